"""The tables and figures in a sweep's folder."""

from pathlib import Path

from ..reports.tables import curve_rows, write_table
from ..storage.files import without_nan, write_json
from .figures import plot_curves, plot_lineage, plot_scores
from .results import POLICY_SCORES, SweepResult
from .space import condition_of


def write_best(folder: Path, result: SweepResult) -> None:
    if result.policy_scores:
        write_json(folder / POLICY_SCORES, {"member": result.best_member} | without_nan(result.policy_scores))
    if result.best_member is not None and not (folder / "best").exists():  # it may have been trained further
        result.save_run(result.best_member, folder / "best")


def write_results(folder: Path, result: SweepResult, metric: str, title: str) -> None:
    names = ["member", *result.points[0], "seed"]
    members = zip(result.members, result.curves, strict=True)
    curves = [{name: member[name] for name in names} | row for member, log in members for row in curve_rows(log)]
    write_table(folder / "members.csv", result.members)
    write_table(folder / "curves.csv", curves)
    plot_curves(result, title, folder / "learning_curves.png")
    if result.points[0]:
        plot_scores(result, metric, title, folder / "scores.png")
    if condition_of(result.points[0]):
        write_table(folder / "overall.csv", result.overall)
    if "parent" in result.curves[0]:
        write_table(folder / "lineage.csv", result.lineage, ["env_steps", "member", "parent", *result.points[0]])
        if result.points[0]:
            plot_lineage(result, title, folder / "lineage.png")
    write_table(folder / "results.csv", result.ranking)
