"""Who runs against whom, on what work, and the ratio that fenv aims for."""

import dataclasses
import os

from .process import ROOT, Setup


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Each library is scored by its best set-up. `targets` holds the wanted ratio of fenv's speed to a peer's.

    With `starts` above 1, the processes are started that often, for a median of the compile times.
    """

    work: str
    libraries: dict[str, list[Setup]]
    targets: dict[str, float | None]
    rounds: int = 7
    starts: int = 1


def _one(function, venv=None, **options):
    return [Setup(function, options, venv=venv)]


def benchmarks(platform):
    """The table that `make bench` runs, and the benchmarks that run only when named."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    devices = 2 ** min(4, cores.bit_length() - 1)  # divides every batch

    def jax_setups(function, options, venv=None, *, splits):
        """XLA's threads slow a small program down, and speed a large one up less than separate devices do."""
        setups = [Setup(function, options, "one device", venv)]
        if platform == "cpu" and cores > 1:
            other = {"label": f"{devices} devices", "devices": devices} if splits else {"label": "one core", "cores": 1}
            setups.append(Setup(function, options, venv=venv, **other))
        return setups

    def ours(options, splits):
        return jax_setups("ours:ppo", options, splits=splits)

    def rejax(options, splits):
        return jax_setups("peers:rejax_ppo", options, ".venv-rejax", splits=splits)

    small = {"num_envs": 4, "num_steps": 128, "num_minibatches": 4, "updates": 200}
    wide = {"num_envs": 1024, "num_steps": 32, "num_minibatches": 8, "updates": 8}
    sweep = small | {"updates": 24, "seeds": 16}
    brax = jax_setups("peers:brax_ppo", wide, ".venv-brax", splits=True)
    table = {
        "small": Benchmark(
            "PPO, CartPole, 4 envs x 128 steps",
            {"fenv": ours(small, False), "Rejax": rejax(small, False)},
            {"Rejax": 2},
            rounds=3,
            starts=3,
        ),
        "wide": Benchmark(
            "PPO, CartPole, 1,024 envs x 32 steps",
            {"fenv": ours(wide, True), "Rejax": rejax(wide, False), "Brax": brax},
            {"Rejax": 3, "Brax": 1},
            rounds=5,
        ),
        "sweep": Benchmark(
            "PPO, 16 seeds of 4 envs x 128 steps",
            {
                "fenv": ours(sweep, True),
                "Rejax vmapped": rejax(sweep, True)[:1],
                "Rejax sharded": rejax(sweep, True)[-1:],
            },
            {"Rejax vmapped": 1.8, "Rejax sharded": 1.8},
            rounds=5,
        ),
        "sac": Benchmark(
            "SAC's gradient steps, 256 x 256, batches of 256",
            {
                "fenv": _one("ours:sac", policy_delay=1),
                "fenv, actor every second step": _one("ours:sac", policy_delay=2),
                "SB3": _one("peers:sb3_sac", package="stable_baselines3"),
                "SBX": _one("peers:sb3_sac", ".venv-sbx", package="sbx"),
                "Rejax": _one("peers:rejax_sac", ".venv-rejax"),
            },
            {"SB3": 3, "SBX": 1, "Rejax": 1},
            rounds=5,
        ),
        "command": Benchmark(
            "A command that trains CartPole for 100k steps",
            {
                "fenv": _one("ours:command", cached=False),
                "fenv, repeated": _one("ours:command", cached=True),
                "SB3": _one("peers:sb3_command"),
            },
            {"SB3": 3},
            rounds=2,
        ),
    }
    for name, env_id in {"cartpole": "CartPole-v1", "pendulum": "Pendulum-v1", "acrobot": "Acrobot-v1"}.items():
        batch = {"env_id": env_id, "num_envs": 4096, "num_steps": 1000}
        functions = {"fenv": "ours:stepping", "gymnax": "peers:gymnax_stepping"}
        libraries = {who: jax_setups(function, batch, splits=True) for who, function in functions.items()}
        table[name] = Benchmark(f"Stepping {env_id}, 4,096 envs", libraries, {"gymnax": 4}, rounds=5)
    return table | _bridge_benchmarks() | _simulator_benchmarks(cores) | _scaling_benchmarks(), _named_benchmarks(cores)


def _bridge_benchmarks():
    def idle(kind, target):
        batch = {"in_torch": kind == "torch", "num_envs": 16, "num_steps": 4000}
        functions = {"fenv": "simulators:idle_bridge", "io_callback": "simulators:idle_io_callback"}
        libraries = {who: _one(function, **batch) for who, function in functions.items()}
        return Benchmark(f"Bridge to an idle {kind} simulator, 16 envs", libraries, {"io_callback": target})

    return {"idle-numpy": idle("NumPy", 8), "idle-torch": idle("torch", 4)}


def _against_bare(work, ours, bare, target=None):
    return Benchmark(work, {"fenv": ours, "bare loop": bare}, {"bare loop": target}, rounds=15)


def _gymnasium(env_id, num_envs, num_steps, target=None):
    batch = {"num_envs": num_envs, "num_steps": num_steps}
    ours = {n: _one("simulators:bridged", env_id=f"gymnasium/{env_id}", num_workers=n, **batch) for n in (0, 2)}
    kinds = {"sync": False, "async": True} if num_envs <= 16 else {"sync": False}  # async has a process per env
    bare = [
        Setup("simulators:bare_gymnasium", batch | {"env_id": env_id, "asynchronous": asynchronous}, label)
        for label, asynchronous in kinds.items()
    ]
    libraries = {"fenv": ours[0], "fenv, 2 workers": ours[2], "Gymnasium": bare}
    return Benchmark(f"Rollout on Gymnasium's {env_id}, {num_envs} envs", libraries, {"Gymnasium": target}, 15)


def _simulator_benchmarks(cores):
    push = {"env_id": "maniskill/PushCube-v1", "num_envs": 16, "num_steps": 50, "ignore_terminations": True}
    cheetah, isaac = {"num_envs": 16, "num_steps": 1000}, {"num_envs": 256, "num_steps": 25}
    return {
        "maniskill": _against_bare(
            "Rollout on ManiSkill PushCube, 16 CPU envs",
            _one("simulators:bridged", sim_backend="physx_cpu", **push),
            _one("simulators:bare_maniskill", num_scenes=16, num_envs=1, num_steps=50, render_backend="cpu"),
            0.95,
        ),
        "isaaclab": _against_bare(
            "Rollout on Isaac Lab's cartpole, 256 envs",
            *(_one("simulators:isaaclab", ".venv-isaac", bare=bare, **isaac) for bare in (False, True)),
            0.95,
        ),
        "envpool": _against_bare(
            "Rollout on EnvPool HalfCheetah, 16 envs",
            _one("simulators:bridged", env_id="envpool/HalfCheetah-v4", **cheetah),
            _one("simulators:bare_envpool", env_id="HalfCheetah-v4", **cheetah),
            0.9,
        ),
        "gymnasium-16": _gymnasium("CartPole-v1", 16, 1000, 1),
        "pushcube": Benchmark(
            "PPO on PushCube, 16 CPU envs",
            {
                "fenv": _one("ours:push_cube", num_workers=min(cores, 16)),
                "SB3, one process": _one("peers:sb3_push_cube", subprocesses=False),
                "SB3, SubprocVecEnv": _one("peers:sb3_push_cube", subprocesses=True),
            },
            {"SB3, one process": 2, "SB3, SubprocVecEnv": 1},
            rounds=5,
        ),
    }


def _scaling_benchmarks():
    base = {"num_envs": 128, "num_steps": 32, "num_minibatches": 8, "updates": 8}
    tenfold = {"10x the envs": "num_envs", "10x the rollout's steps": "num_steps", "10x the updates": "updates"}
    sizes = {"fenv": base} | {name: base | {size: 10 * base[size]} for name, size in tenfold.items()}
    libraries = {name: [Setup("ours:ppo", options, sized=True)] for name, options in sizes.items()}
    return {"scaling": Benchmark("PPO, CartPole, from 128 envs x 32 steps", libraries, {}, 5)}


def _named_benchmarks(cores):
    def particles(device, num_envs):
        kinds = {"fenv": {}, "fenv, host": {"transport": "host"}, "fenv, main thread": {"main_thread": True}}
        batch = {"device": device, "num_envs": num_envs, "num_steps": 200}
        kinds["bare loop"] = {"bare": True}
        libraries = {name: _one("simulators:particles", **batch, **options) for name, options in kinds.items()}
        return Benchmark(f"Rollout on a nearly free torch simulator on {device}", libraries, {"bare loop": None}, 15)

    push = {"env_id": "maniskill/PushCube-v1", "num_envs": 1024, "num_steps": 100, "ignore_terminations": True}
    acrobot = {"num_envs": 16, "num_steps": 300, "num_workers": 1}
    old_python = str(ROOT / ".venv-gym-0.23/bin/python")
    return {
        "minigrid": _gymnasium("MiniGrid-DoorKey-5x5-v0", 16, 250),
        "gymnasium-256": _gymnasium("CartPole-v1", 256, 64),
        "torch-cpu": particles("cpu", 1024),
        "torch-cuda": particles("cuda", 4096),
        "maniskill-cuda": _against_bare(
            "Rollout on ManiSkill PushCube, 1,024 CUDA envs",
            _one("simulators:bridged", **push),
            _one("simulators:bare_maniskill", num_scenes=1, num_envs=1024, num_steps=100),
            0.95,
        ),
        "old-gym": Benchmark(
            "Rollout on Acrobot in old Gym under Python 3.8, 16 envs",
            {
                "fenv": _one("simulators:bridged", env_id="gym/Acrobot-v1", python=old_python, **acrobot),
                "a Gymnasium worker": _one("simulators:bridged", env_id="gymnasium/Acrobot-v1", **acrobot),
            },
            {"a Gymnasium worker": None},
            15,
        ),
    }
