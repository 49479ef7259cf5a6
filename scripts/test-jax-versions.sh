#!/usr/bin/env bash
# Test the oldest versions that pyproject.toml allows, and the newest. The bridge leans on experimental JAX.
# `make test` covers the JAX between them that Python 3.11 gets.
set -euo pipefail

check() {
  local venv=$1 interpreter=$2 resolution=$3
  shift 3
  [ -x "$venv/bin/python" ] || "$interpreter" -m venv --without-pip "$venv"
  bash scripts/pip-install.sh "$venv" --upgrade --resolution "$resolution" --editable ".[onnx]"
  bash scripts/pip-install.sh "$venv" --editable ".[test]"
  "$venv/bin/python" -c 'import jax; print("JAX", jax.__version__)'
  "$venv/bin/pytest" --quiet -p no:cacheprovider -m "not simulator" tests/bridge/test_bridge.py \
    tests/bridge/test_main_thread.py tests/agents/storage/test_runs.py tests/test_numerics.py "$@"
  "$venv/bin/pytest" --quiet -p no:cacheprovider tests/agents/storage/test_export.py tests/agents/storage/test_onnx.py
}

# Between them, these use every core dependency: checkpoints, plots, flags, the disk cache and Sobol points.
use_commands() (
  fenv=$PWD/$1/bin/fenv work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cd "$work"
  export XDG_CACHE_HOME=$work JAX_DISABLE_MOST_OPTIMIZATIONS=true
  small=(CartPole-v1 --total-steps 64 --num-envs 2 --num-steps 16 --hidden-sizes 2 --eval-episodes 1)
  "$fenv" train "${small[@]}" --out run
  "$fenv" eval run --episodes 1
  "$fenv" sweep "${small[@]}" --vary learning_rate=log:1e-4..1e-2 --samples 2 --seeds 1
)

newest=$(bash scripts/find-python.sh 3.12 3.13 3.14)
# The commands train, sweep and load a run in a new process, so the tests of that are left to the newest.
check .venv-oldest-jax "${PYTHON:-python3}" lowest-direct -k "not fit_and_sweep and not a_new_process_acts"
use_commands .venv-oldest-jax
check .venv-newest-jax "$newest" highest tests/agents/algorithms/test_ppo.py tests/agents/cli/test_{startup,threads}.py
