"""How `info` is combined over the repeats of one action, for native envs and simulators alike."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

# Keys of `info` that fenv adds. Over repeated actions `success` means "ever", and LAST_SUCCESS "still".
LAST_SUCCESS, PHYSICS = "last_success", "physics"
# Scores are made of these, whatever their dtypes.
_ALWAYS_SUMMED = ("raw_reward", "game_over", "success", "is_success")


def summed_entries(info: Mapping[str, Any], sum_info: tuple[str, ...], last_info: tuple[str, ...]) -> Any:
    """A tree like `info`, of whether each entry adds up over the repeats. If not, it keeps its last value.

    Only the dtypes in `info` matter. The sum of a flag is whether it was ever true.
    """
    names = [_path_name(path) for path, _ in jax.tree.leaves_with_path(info)]
    known = sorted({owner for name in names for owner in _owners(name)})
    for option, given in {"sum_info": sum_info, "last_info": last_info}.items():
        if unknown := sorted(set(given) - set(known)):
            raise ValueError(f"{option} names {unknown}, but the keys of info are {known}.")
    if both := sorted(set(sum_info) & set(last_info)):
        raise ValueError(f"{both} are in both sum_info and last_info. Name each in one.")

    def is_summed(path: Any, leaf: Any) -> bool:
        for name in _owners(_path_name(path)):
            if name in (*last_info, LAST_SUCCESS, PHYSICS):
                return False
            if name in (*sum_info, *_ALWAYS_SUMMED):
                return True
        return bool(leaf.dtype == np.bool_)

    return jax.tree.map_with_path(is_summed, info)


def _path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _owners(name: str) -> Iterator[str]:
    """`log/reward/speed`, then `log/reward`, then `log`."""
    while name:
        yield name
        name = name.rpartition("/")[0]
