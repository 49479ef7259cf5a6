"""The config.json of earlier run formats. Formats 1 and 2 held only PPO."""

from typing import Any

import fenv

from ...networks.observations import layout_of, parts_of

_ACTOR = ("hidden_sizes", "activation", "memory_size", "actor_encoder")
_ROLES = ("actor_keys", "critic_keys", "image_keys", "image_layout", "mask_keys", "raw_keys")
_PYTHON_ENVS = ("gymnasium", "gym", "envpool")
_SIMULATORS = (*_PYTHON_ENVS, "maniskill", "isaaclab", "isaacgym")
# The keys of `metadata` that were fenv's own, with the type that fenv gave each.
_CONTROL = {"preset": str, "not_carried_over": list, "imports": list, "init_from": dict, "curriculum": bool}
_CONTROL |= {"diverged": bool, "may_be_a_subclass": bool, "description": dict, "policies": dict}
_CONTROL |= {"fingerprint": int, "env_fingerprint": int, "code_fingerprint": int}


def current_config(config: dict[str, Any]) -> dict[str, Any]:
    version = config["format_version"]
    config = _to_format_3(config) if version < 3 else config
    return _to_format_4(config) if version < 4 else config


def _to_format_4(config: dict[str, Any]) -> dict[str, Any]:
    metadata = dict(config["metadata"])
    own = {name: metadata.pop(name) for name, kind in _CONTROL.items() if isinstance(metadata.get(name), kind)}

    def identity(name: str, checksum: int | None) -> dict[str, Any]:
        """It can be compared only with that of another old run."""
        return {"values": {} if checksum is None else {name: str(checksum)}, "outputs": {}, "setup": "", "source": {}}

    fields = {
        "metadata": metadata,
        "idles_at_first": True,
        "env_description": own.get("description", {}),
        "teachers": {name: {"run": folder} for name, folder in own.get("policies", {}).items()},
        "curriculum": {"name": None} if own.get("curriculum") else None,
        "env_identity": identity("built by hand", own.get("env_fingerprint")),
        "agent_identity": identity("code", None if own.get("policies") else own.get("code_fingerprint")),
    }
    config = {"reporting": {}, "changes": []} | config | own | fields
    return _with_former_defaults(config) | {"settings": _with_automatic_buffer(config["settings"], config["changes"])}


def _with_former_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Spell out the env options whose defaults have changed since, for the training env and for another id's."""
    parts = {part.name for part in parts_of(fenv.spaces.from_json(config["observation_space"]))}
    options, reporting = config["env_options"], config["reporting"]
    kept = _former_defaults(config["env_id"], options, "action_mask" in parts)
    if (eval_id := reporting.get("eval_env")) and eval_id != config["env_id"]:
        own = reporting.get("eval_env_options", {})
        reporting = reporting | {"eval_env_options": own | _former_defaults(eval_id, own, "action_mask" in parts)}
    return config | {"env_options": options | kept, "kept_defaults": list(kept), "reporting": reporting}


def _former_defaults(env_id: str, options: dict[str, Any], has_mask: bool) -> dict[str, Any]:
    prefix, former = env_id.partition("/")[0], dict[str, Any]()
    if prefix in _SIMULATORS:
        former["reset_nonfinite"] = False
    if prefix == "playground":
        former["impl"] = "mjx"
    if env_id == "mujoco/Go1Walk" and options.get("engine") != "mjx":  # whose line search had converged by then
        former["ls_iterations"] = 5
    if prefix in _PYTHON_ENVS and options.get("frame_skip", 1) != 1 and options.get("info_keys"):
        names, last = ([x] if isinstance(x, str) else x for x in (options["info_keys"], options.get("last_info", ())))
        former["sum_info"] = [name for name in names if name not in last]
    unmasked = {"action_mask": False} if prefix in _PYTHON_ENVS and not has_mask else {}  # "auto" passed over a misfit
    return {name: value for name, value in former.items() if name not in options} | unmasked


def _with_automatic_buffer(settings: dict[str, Any], changes: list[dict[str, Any]]) -> dict[str, Any]:
    """SAC spelt out the size that it had chosen, which now grows with total_steps."""
    budgets = (
        one["total_steps"] for one in (*(change["former"] for change in changes), settings) if "total_steps" in one
    )
    is_automatic = is_automatic_buffer(settings | {"total_steps": next(budgets, 0)})
    return settings | {"buffer_size": None} if is_automatic else settings


def is_automatic_buffer(settings: dict[str, Any]) -> bool:
    """Whether it is SAC with the size that it would choose. Format 3 does not say whether the user gave that."""
    return "policy_delay" in settings and settings.get("buffer_size") == min(settings["total_steps"], 1_000_000)


def _to_format_3(config: dict[str, Any]) -> dict[str, Any]:
    settings, parts = dict(config["ppo"]), parts_of(fenv.spaces.from_json(config["observation_space"]))
    if config["format_version"] == 1:  # both MLPs saw the whole observation, whatever its parts were called
        everything = [part.name for part in parts]
        settings |= {"actor_keys": everything, "critic_keys": everything, "image_keys": [], "mask_keys": []}
    settings |= {name: {"code": settings[name]} for name in ("actor_encoder", "critic_encoder") if settings.get(name)}
    images = {part.name: part.space.shape for part in parts if part.name in settings["image_keys"]}
    settings["image_layout"] = [f"{name}={layout_of(len(shape), _row_axis(shape))}" for name, shape in images.items()]
    policy = {name: settings[name] for name in _ACTOR + _ROLES if name in settings}
    return config | {"agent": "ppo", "settings": settings, "policy": policy, "metadata": {"may_be_a_subclass": True}}


def _row_axis(shape: tuple[int, ...]) -> int:
    return max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
