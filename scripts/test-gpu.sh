#!/usr/bin/env bash
# Run tests/gpu with the interpreter $1 as it is: nothing is installed or downloaded, and fenv itself need not be
# installed. $2 is cuda, or cpu for the same tests at a small size.
set -euo pipefail
python=$1 device=$2

# The package fenv_agents lives in agents/, which only an install would tell Python.
packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
ln -s "$PWD/agents" "$packages/fenv_agents"
export PYTHONPATH=$PWD:$packages${PYTHONPATH:+:$PYTHONPATH} XLA_PYTHON_CLIENT_PREALLOCATE=false
# With CI set, a test that lacks a package fails. Otherwise it would skip, and the run would pass.
export CI=true PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

case $device in
  cpu)
    export JAX_PLATFORMS=cpu CUDA_VISIBLE_DEVICES="" FENV_QUICK=${FENV_QUICK-1}
    # `make test-all` runs that file's CPU cases. Here it only has to import.
    selection=(-m "not gpu" --deselect tests/bridge/)
    # GPU images often lack these packages. Hiding them lets CI notice a test that starts to need one.
    hidden="gymnasium hypothesis tyro"
    ;;
  cuda)
    selection=(-m "") hidden=""
    "$python" -c '
import sys, jax, torch
if jax.default_backend() != "gpu" or not torch.cuda.is_available():
    sys.exit(f"JAX and torch must both see a GPU, but JAX has {jax.devices()} and torch {torch.cuda.device_count()} GPUs. "
             "`fenv doctor` says why. Set PYTHON= to another interpreter, or use DEVICE=cpu.")'
    ;;
  *) echo "DEVICE is '$device', but must be cuda or cpu." >&2; exit 2 ;;
esac

"$python" -c '
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop().split()))
import pytest
sys.exit(pytest.main())' -p no:cacheprovider "${selection[@]}" tests/bridge/test_devices.py tests/gpu "$hidden"
