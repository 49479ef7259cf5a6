#!/usr/bin/env bash
# The bridge leans on experimental JAX, so test it on the oldest JAX we support and on the newest.
set -euo pipefail
python=${PYTHON:-python3}

# The newest JAX needs Python 3.12 or later.
newer_python() {
  for candidate in "$python" python3.12 python3.13 python3.14 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "Testing the newest JAX needs Python 3.12 or later. Install it, or set PYTHON." >&2
  return 1
}

check() {
  local venv=$1 interpreter=$2 requirement=$3
  [ -x "$venv/bin/python" ] || "$interpreter" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --upgrade "$requirement" --editable ".[test,gymnasium]"
  "$venv/bin/python" -c 'import jax; print("JAX", jax.__version__)'
  "$venv/bin/pytest" --quiet --numprocesses 2 tests/test_bridge.py tests/test_runs.py
}

newest=$(newer_python)
check .venv-oldest-jax "$python" "jax==0.7.1"
check .venv-newest-jax "$newest" jax
