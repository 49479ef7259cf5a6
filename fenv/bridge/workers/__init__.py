"""A pool of worker processes, under this Python or another, over shared memory.

Workers are fresh interpreters with one thread each, never forks. They share at most 32 GiB of memory, and a step is one
byte each way. A worker under another Python loads only modules that need no JAX, and keeps the contract for its share.
So `simulators/gym/batch.py` drives Gym's and Gymnasium's envs in every process, and `plain_spaces.py` converts their
spaces. For the same reason, `call` and `set_attr` travel as plain data, which `tasks.py` answers.
"""
