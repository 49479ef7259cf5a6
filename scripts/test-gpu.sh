#!/usr/bin/env bash
# The device tests and the bridge benchmark, with the interpreter $1 as it is: nothing is installed.
# $2 is cuda, or cpu to rehearse.
set -euo pipefail
python=$1 device=$2
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} XLA_PYTHON_CLIENT_PREALLOCATE=false

case $device in
  cpu) cases="not gpu" ;;
  cuda)
    cases=""
    # Otherwise every GPU test would skip, and the run would pass.
    "$python" -c '
import sys, jax, torch
if jax.default_backend() != "gpu" or not torch.cuda.is_available():
    sys.exit(f"Both must see a GPU, but JAX has {jax.devices()} and torch {torch.cuda.device_count()} GPUs. "
             "Set PYTHON= to an interpreter where they do, or rehearse with DEVICE=cpu.")'
    ;;
  *) echo "DEVICE is '$device', but must be cuda or cpu." >&2; exit 2 ;;
esac
"$python" -m pytest -p no:cacheprovider -m "$cases" tests/bridge/test_devices.py
"$python" -m benchmarks.speed "torch-$device"
