#!/usr/bin/env bash
# The bridge leans on experimental JAX, so test it on the oldest JAX we support and on the newest.
# `make test` covers the one between that Python 3.11 gets.
set -euo pipefail

check() {
  local venv=$1 interpreter=$2 requirement=$3
  [ -x "$venv/bin/python" ] || "$interpreter" -m venv --without-pip "$venv"
  bash scripts/pip-install.sh "$venv" --upgrade "$requirement" --editable ".[test,gymnasium]"
  "$venv/bin/python" -c 'import jax; print("JAX", jax.__version__)'
  "$venv/bin/pytest" --quiet -p no:cacheprovider tests/bridge/test_bridge.py tests/bridge/test_main_thread.py \
    tests/agents/storage/test_runs.py tests/test_numerics.py
}

newest=$(bash scripts/find-python.sh 3.12 3.13 3.14)
check .venv-oldest-jax "${PYTHON:-python3}" "jax==0.7.1"
check .venv-newest-jax "$newest" jax
