"""A 95% interval covers what it claims, or there is none."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from fenv_agents.reports.plots import plot_bands
from fenv_agents.reports.statistics import interval
from fenv_agents.sweeps.ranking import rank, rank_across


def two_modes(failing, gap):
    return lambda rng, shape: rng.normal(size=shape) + gap * (rng.random(shape) > failing)


SCORES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "even modes": two_modes(0.5, 20),
    "40% fail": two_modes(0.4, 40),
    "30% fail": two_modes(0.3, 40),
    "25% fail": two_modes(0.25, 20),
    "10% fail": two_modes(0.1, 20),
    "70% fail": two_modes(0.7, 10),
    "all or nothing": lambda rng, shape: 500.0 * (rng.random(shape) > 0.3),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("seeds", [3, 5, 8, 16])
def test_an_interval_that_is_given_covers_the_true_interquartile_mean(kind, seeds):
    rng = np.random.default_rng(0)
    truth = stats.trim_mean(SCORES[kind](rng, 200_000), 0.25)
    low, high = interval(SCORES[kind](rng, (2000, seeds)))
    is_given = np.isfinite(low)
    assert is_given.mean() > 0.9 if seeds >= 8 else not is_given.any()
    assert np.sum((low <= truth) & (truth <= high)) >= 0.93 * is_given.sum()


def test_with_many_seeds_it_is_nearly_as_narrow_as_yuens():
    scores = np.random.default_rng(0).normal(size=200)
    theirs = stats.mstats.trimmed_mean_ci(scores, (0.25, 0.25))
    assert np.ptp(interval(scores)) == pytest.approx(np.ptp(theirs), rel=0.15)


def test_a_table_gives_none_for_few_seeds_for_ties_or_over_conditions():
    scores = np.array([np.arange(8.0), [*range(7), np.nan], np.ones(8)])
    rows = sorted(rank([{"gamma": value} for value in range(3)], scores), key=lambda row: row["point"])
    assert [np.isfinite([row["low"], row["high"]]).tolist() for row in rows] == [[True] * 2, [False] * 2, [False] * 2]
    assert [(row["iqm"], row["min"], row["max"]) for row in rows] == [(3.5, 0, 7), (3, 0, 6), (1, 1, 1)]
    assert np.isnan(rank_across([{"env.pay": 1}, {"env.pay": 2}], scores[[0, 0]])[0]["low"])


@pytest.mark.parametrize(("seeds", "bands", "lines"), [(3, 0, 4), (8, 1, 1)])
def test_a_figure_draws_the_seeds_where_it_has_no_band(seeds, bands, lines, tmp_path, monkeypatch):
    figures, steps = [], np.arange(1, 11)
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    logs = [{"env_steps": steps, "episodes": np.ones(10), "episode_return": steps * seed} for seed in range(seeds)]
    plot_bands({("task", "group"): logs}, "episode_return", tmp_path / "curves.png")
    (axes,), (legend,) = figures[0].axes, figures[0].legends
    assert (len(axes.collections), len(axes.lines)) == (bands, lines)
    assert ("95%" in legend.get_title().get_text()) == bool(bands)
