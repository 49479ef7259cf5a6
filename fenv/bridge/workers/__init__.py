"""Worker processes: a pool under this interpreter, or guests under another, over shared memory."""
