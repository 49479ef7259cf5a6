#!/usr/bin/env bash
# Print a Python whose version is one of the arguments, the first preferred. It looks on PATH, then in pyenv.
set -euo pipefail
for version in "$@"; do
  for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
    "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && exit 0
  done
done
echo "This needs Python $1. Install it so that python$1 is on PATH, or with pyenv." >&2
exit 1
