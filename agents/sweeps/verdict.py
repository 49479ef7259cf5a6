"""Whether the winner really beats the base settings, on seeds that chose neither."""

from collections.abc import Sequence

import numpy as np

from ..reports.statistics import estimate
from ..reports.tables import label
from .space import Point, condition_key, condition_of, numbers_by

_LEVEL = 0.05
_LEAST_SEEDS = 6  # with fewer, not even a win on each reaches that level


def against_base(points: Sequence[Point], scores: np.ndarray, base: str) -> list[str]:
    """A sentence for each condition in which a confirmation has both: first the winner, and then the base."""
    lines = []
    for pair in (group for group in numbers_by(condition_key, points) if len(group) == 2):
        where = "".join(f"With {name}={label(value)}: " for name, value in condition_of(points[pair[0]]).items())
        lines.append(where + _sentence(scores[pair], base))
    return lines


def _sentence(scores: np.ndarray, base: str) -> str:
    """The two rows share their seeds, and with them their episodes, so the test is of pairs."""
    from scipy import stats  # slow to import

    if scores.shape[1] < _LEAST_SEEDS:
        return f"To tell whether the winner beats {base} takes {_LEAST_SEEDS} fresh seeds. See --confirm-seeds."
    known = scores[np.isfinite(scores)]
    worst = known.min() - np.ptp(known) - 1 if known.size else 0  # for a seed that diverged
    gains = np.subtract(*np.where(np.isfinite(scores), scores, worst))
    sides = [stats.wilcoxon(gains, alternative=side).pvalue if gains.any() else 1 for side in ("greater", "less")]
    p_value = min(1, 2 * min(sides))
    outcome = "is not shown to beat" if p_value >= _LEVEL else "beats" if sides[0] < sides[1] else "loses to"
    iqms = " against ".join(label(estimate(row[None])["iqm"]) for row in scores)
    return f"The winner {outcome} {base}: {iqms}, with p = {p_value:.2g} in a two-sided Wilcoxon signed-rank test."
