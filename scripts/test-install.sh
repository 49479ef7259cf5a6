#!/usr/bin/env bash
# Install fenv as a user would, each time into a new environment outside the checkout, and use it there.
# With no argument: the core alone, from a wheel on Python 3.11 and from a git URL on 3.12.
# With arguments: each of those extras by itself. "all" is every extra, and "core" none. $VERSION is the Python.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# What each extra is for.
declare -A uses=(
  [gymnasium]='train gymnasium/CartPole-v1 --num-workers 1'
  [minigrid]='train gymnasium/MiniGrid-Empty-5x5-v0'
  [envpool]='train envpool/CartPole-v1'
  [maniskill]='train maniskill/PushCube-v1'
  [brax]='train brax/inverted_pendulum'
  [playground]='train playground/CartpoleBalance'
  [gymnax]='train gymnax/Breakout-MinAtar'
  [jumanji]='train jumanji/Snake-v1'
  [mujoco]='train mujoco/ArmReach --env-option engine=mjx'
  [go1]='train mujoco/Go1Walk'
  [tensorboard]='train CartPole-v1 --tensorboard'
  [wandb]='train CartPole-v1 --wandb trial'
  [play]='import_viewer'
  [video]='stored record --episodes 2 --max-steps 5'
  [onnx]='stored export'
  [sb3]='adapt to_sb3(env, 2).reset()'
  [torchrl]='adapt to_torchrl(env, 2).rollout(3)'
  [skrl]='adapt to_skrl(env, 2).reset()'
)

cli() { WANDB_MODE=offline XDG_CACHE_HOME=$work/user/cache "$venv/bin/fenv" "$@"; }
train() {
  cli train "$@" --total-steps 16 --num-envs 2 --num-steps 8 --num-minibatches 2 --eval-episodes 2 \
    --env-option max_episode_steps=5
}
stored() { train CartPole-v1 --out run && cli "$1" run "${@:2}"; }
import_viewer() { "$venv/bin/python" -c "import fenv.viewer.page"; }
adapt() { "$venv/bin/python" -c "import fenv; env = fenv.make('CartPole-v1'); fenv.adapters.$*"; }
readme=$(sed -n '/^```python$/,/^```$/{/^```/!p}' README.md)
run_readme() { "$venv/bin/python" -c "$readme" | awk '{ print } END { exit !($1 >= 475) }'; }
solve() {
  cli train CartPole-v1 | "$venv/bin/python" -c 'import json, sys; sys.exit(json.load(sys.stdin)["eval_return_mean"] < 475)' &&
    ls cache/fenv/*-cache
}

use_core() { run_readme && solve; }

try() {
  local version=$1 requirement=$2
  shift 2
  echo "== Python $version, ${requirement//$work\//}: $*"
  venv=$work/user/venv
  "$(bash scripts/find-python.sh "$version")" -m venv --without-pip "$venv"
  bash scripts/pip-install.sh "$venv" "$requirement"
  case $requirement in
    *'[gymnax]') bash scripts/pip-install.sh "$venv" --no-deps gymnax==1.1.0 ;;
    *'[maniskill]')
      bash scripts/pip-install.sh "$venv" --no-deps mani_skill==3.0.1
      bash scripts/install-vulkan.sh "$venv"
      ;;
  esac
  (cd "$work/user" && "$@") >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
  rm -rf "$work/user"
}

# A repository of the working tree's files, so that nothing depends on what is ignored or was built before.
mkdir "$work/source"
git ls-files --cached --others --exclude-standard -z | tar --null --ignore-failed-read -T - -c | tar -x -C "$work/source"
git -C "$work/source" init --quiet
git -C "$work/source" add .
git -C "$work/source" -c user.name=fenv -c user.email=fenv@localhost commit --quiet --no-gpg-sign -m fenv
.venv-uv/bin/python -m pip wheel --quiet --no-deps --wheel-dir "$work" "$work/source"
wheel=$(echo "$work"/*.whl)

try_core() {
  try "$1" "$wheel" use_core
  try "$2" "git+file://$work/source" run_readme
}

if [ $# = 0 ]; then
  try_core 3.11 3.12
  exit
fi
[ "$1" != all ] || set -- core "${!uses[@]}"
for extra in "$@"; do
  if [ "$extra" = core ]; then
    try_core "${VERSION:-3.11}" "${VERSION:-3.11}"
    continue
  fi
  # shellcheck disable=SC2086
  try "${VERSION:-3.11}" "${wheel}[$extra]" ${uses[$extra]:?is not an extra of fenv}
done
