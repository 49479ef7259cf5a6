"""A trained network's weights for an observation that has grown. New inputs start with weights of zero.

This serves `init_from`. The observation may gain parts, or elements at the end of a vector. In a longer vector, the old
elements must keep their bounds, and their places in the env's `describe()`. The old statistics count as at most a tenth
of the new run's steps, so they can follow a changed task.
"""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from fenv.spaces import Box

from .networks import cnn_features
from .observations import Part

Weights = dict[str, np.ndarray]  # under names such as `hidden_0.kernel`


def predecessor(part: Part, former: Sequence[Part], present: Sequence[Part]) -> Part | None:
    """The one of a network's `former` inputs that `part` goes on from. A vector may have grown at its end.

    A whole observation has no name to go by, so it matches a sole input.
    """
    is_renamed = len(former) == len(present) == 1 and not (former[0].path and part.path)
    for old in (old for old in former if (is_renamed or old.name == part.name) and old.layout == part.layout):
        are_vectors = all(isinstance(one.space, Box) and len(one.space.shape) == 1 for one in (old, part))
        if old.space == part.space or (are_vectors and old.space.shape <= part.space.shape):
            return old
    return None


def grown(trained: Weights, fresh: Weights, former: Sequence[Part], present: Sequence[Part]) -> Weights:
    """Weights like `fresh` that compute what `trained` did. The parts are in the order of the encoded features."""
    sources = [predecessor(part, former, present) for part in present]
    first = "hidden_0" if any("hidden_0." in name for name in fresh) else "output"
    weights = {}
    for name, value in fresh.items():
        if cnn := re.search(r"cnn_(\d+)", name):  # one for each image, numbered by its place
            source = sources[int(cnn[1])]
            weights[name] = trained[name.replace(cnn[0], f"cnn_{former.index(source)}")] if source else value
        elif re.search(rf"\b({first}|memory\.i[rzn])\.kernel$", name):
            *blocks, rest = np.split(trained[name], list(itertools.accumulate(map(_width, former))))
            kept = [blocks[former.index(source)] if source else rest[:0] for source in sources]
            padded = [
                np.pad(rows, [(0, _width(part) - len(rows)), (0, 0)]) for part, rows in zip(present, kept, strict=True)
            ]
            weights[name] = np.concatenate([*padded, rest])  # the rest read a memory or an action
        else:
            weights[name] = trained[name]
    return weights


def _width(part: Part) -> int:
    return cnn_features(part.encoded_shape) if part.is_image else part.num_statistics
