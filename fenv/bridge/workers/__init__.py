"""A pool of worker processes, under this Python or another, over shared memory."""
