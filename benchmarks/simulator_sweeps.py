"""Sweep the learning rate on one real simulator. Exits with 1 unless a rate of 0 ranks last.

python benchmarks/simulator_sweeps.py envpool|maniskill
.venv-isaac/bin/python benchmarks/simulator_sweeps.py isaaclab
"""

import sys
from pathlib import Path

import fenv
from fenv_agents import preset, sweep

ROBOT_FILE = str(Path(fenv.bridge.__file__).with_name("cartpole.usda"))
OFFLINE = {"cfg": {"scene.ground": None, "scene.cartpole.spawn.usd_path": ROBOT_FILE}}
# The id, each member's envs and steps, the rates, the seeds, and the env's options.
SWEEPS = {
    "envpool": ("envpool/CartPole-v1", 16, 30_000, [0, 5e-4, 2e-3], 4, {}),
    "maniskill": ("maniskill/PushCube-v1", 8, 12_000, [0, 1.5e-4, 3e-4], 1, {}),
    "isaaclab": ("isaaclab/Isaac-Cartpole-Direct", 64, 60_000, [0, 3e-4, 1e-3], 2, OFFLINE),
}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in SWEEPS:
        sys.exit(__doc__)
    env_id, num_envs, total_steps, rates, seeds, options = SWEEPS[sys.argv[1]]
    ppo, options = preset(env_id, num_envs=num_envs, **options)
    ppo = ppo.replace(total_steps=total_steps)
    result = sweep(ppo, env_id, {"learning_rate": rates}, seeds, eval_episodes=16, confirm_seeds=0, env_options=options)
    print(result)
    sys.exit(result.ranking[-1]["learning_rate"] != 0)
