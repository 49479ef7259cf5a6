"""A worker's side of the link. Under another Python, `boot.py` starts it.

All that a worker loads there must keep to Python 3.8, and import only NumPy. pyproject.toml lists those files for ruff.
"""
