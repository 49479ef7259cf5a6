#!/usr/bin/env bash
# Give ManiSkill a Vulkan device. If the machine has none, put Mesa's software driver into the
# virtual environment $1, where fenv looks for it.
set -euo pipefail
venv=$(cd "$1" && pwd)

has_device() {
  "$venv/bin/python" -c 'from fenv.simulators.vulkan import require_device; require_device()' >/dev/null 2>&1
}

has_device && exit 0
for installer in micromamba mamba conda; do
  if command -v "$installer" >/dev/null; then
    echo "No Vulkan device: installing conda-forge's mesa-lavapipe (about 300 MB) with $installer."
    "$installer" create --yes --quiet --prefix "$venv/vulkan" --override-channels --channel conda-forge mesa-lavapipe
    has_device && exit 0
    echo "The driver is installed, but ManiSkill cannot use it. If VK_ICD_FILENAMES is set, unset it." >&2
    exit 1
  fi
done
echo "No Vulkan device, so ManiSkill cannot run. Install micromamba or conda, then run: make vulkan" >&2
exit 1
