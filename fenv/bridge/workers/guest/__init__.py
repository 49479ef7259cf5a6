"""What runs in a worker under another interpreter, where it is loaded by path as `fenv_guest`.

It must keep to Python 3.8, and import only NumPy and the simulator: nothing from the rest of fenv.
"""
