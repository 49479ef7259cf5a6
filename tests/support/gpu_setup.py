"""Where the tests of tests/gpu run, and at what size."""

import os

import jax

ON_CUDA = jax.default_backend() == "gpu"
TORCH_DEVICE = "cuda:0" if ON_CUDA else "cpu"
QUICK = bool(os.environ.get("FENV_QUICK"))
