"""The `Preset` record, and how to fit one to another number of envs."""

from typing import Any, NamedTuple

_MIN_MINIBATCH_SIZE = 32


class Preset(NamedTuple):
    """Where training on a task starts from.

    Attributes:
        settings: The agent's fields and their values.
        env_options: Keywords for `fenv.make`.
        source: Where the settings came from, as a phrase to print.
        not_carried_over: What the source does and these settings do not.
    """

    settings: dict[str, Any]
    env_options: dict[str, Any]
    source: str
    not_carried_over: tuple[str, ...] = ()


def scaled_for_cpu(preset: Preset, num_envs: int) -> Preset:
    """At most `num_envs` envs, for as many updates as before."""
    published, total_steps = preset.settings["num_envs"], preset.settings["total_steps"]
    if published <= num_envs:
        return preset
    preset = with_num_envs(preset, num_envs)
    return preset._replace(
        settings=preset.settings | {"total_steps": total_steps * num_envs // published},
        source=f"{preset.source}, scaled down for a CPU from {published:,} envs to {num_envs:,}",
    )


def with_num_envs(preset: Preset, num_envs: Any) -> Preset:
    """Another number of envs, with fewer minibatches if they would otherwise be unequal or tiny."""
    if not (isinstance(num_envs, int) and num_envs > 0):  # not given, or for the agent to refuse
        return preset
    settings = preset.settings
    samples = num_envs * settings["num_steps"]
    sequences = samples // settings.get("sequence_length", settings["num_steps"] if "memory_size" in settings else 1)
    most = max(1, min(settings["num_minibatches"], samples // _MIN_MINIBATCH_SIZE))
    minibatches = next(count for count in range(most, 0, -1) if sequences % count == 0)
    return preset._replace(settings=settings | {"num_envs": num_envs, "num_minibatches": minibatches})
