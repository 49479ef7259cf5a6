#!/usr/bin/env bash
# Install packages into the virtual environment $1. uv does it in seconds, and shares files between
# environments. It does not read pip's settings, so pip takes over if it fails.
set -euo pipefail
python=$1/bin/python
shift
# Builds of fenv write into the checkout, so two must not overlap.
if command -v flock >/dev/null; then
  exec 9<"$0"
  flock 9
fi
.venv-uv/bin/uv pip install --quiet --python "$python" "$@" && exit 0
echo "uv could not install this, so trying pip." >&2
.venv-uv/bin/python -m pip --python "$python" install --quiet --no-compile "$@"
