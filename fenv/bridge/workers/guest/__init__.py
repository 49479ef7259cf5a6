"""A worker's side of the link. Under another interpreter, `boot.py` starts it.

All that such a worker loads must keep to Python 3.8, and import only NumPy. pyproject.toml lists those files for ruff.
"""
