"""Logging to Weights & Biases, with the real client, offline."""

import contextlib
import json
import struct

import psutil
import pytest
from agent_toys import QUIET, Drift, Stop, contents, stop_at

from fenv_agents import fit, sweep

pytestmark = [pytest.mark.simulator("wandb"), pytest.mark.slow]

_BLOCK, _HEADER = 32_768, 7


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    import wandb

    monkeypatch.chdir(tmp_path)
    folders = dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in (folders | {"MODE": "offline", "ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield
    with contextlib.suppress(ConnectionError):  # one test has killed its service
        wandb.teardown()


def records_in(path):
    """The client's file is a LevelDB log, in whose blocks a record may be split."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = path.read_bytes(), _HEADER, b""
    while place + _HEADER <= len(data):
        if (left := -place % _BLOCK) and left < _HEADER:
            place += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, place)
        pieces += data[place + _HEADER :][:size]
        place += _HEADER + size
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


def values_of(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def logged(folder):
    """For each time that the client was started: its run, its rows and its summary."""
    starts = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        records = list(records_in(path))
        run = next(record.run for record in records if record.HasField("run"))
        rows = [values_of(record.history.item) for record in records if record.HasField("history")]
        summary = values_of(item for record in records for item in record.summary.update)
        starts.append((run, rows, summary))
    return starts


def test_settings_metrics_and_videos_arrive_and_a_resumed_run_is_the_same_run(tmp_path):
    with pytest.raises(Stop):
        options = {"record_every": 32, "metadata": {"password": "hunter2"}, "callback": stop_at(32)}
        fit(Drift(rate=3), "CartPole-v1", "run", wandb="team/robots", **options, **QUIET)
    result = fit(Drift(rate=3), out="run", resume=True, **QUIET)
    (first, early, _), (second, late, summary) = logged(tmp_path)
    assert (first.entity, first.project, first.display_name) == ("team", "robots", "run")
    assert first.run_id == second.run_id
    config = values_of(first.config.update)
    assert (config["rate"], config["env_id"], config["metadata"]) == (3, "CartPole-v1", {"password": "<hidden>"})
    assert [row["_step"] for row in early + late] == [16, 32, 48, 64]
    assert [any(name.startswith("video") for name in row) for row in early + late] == [False, True] * 2
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/videos/*.mp4"))) == 2
    assert summary["eval_return_mean"] == result.summary["eval_return_mean"]
    assert not any(b"hunter2" in data for data in contents(tmp_path / "wandb").values())

    fit(Drift(rate=3, total_steps=80), out="run", resume=True, wandb="", record_every=0, **QUIET)
    fit(Drift(rate=3, total_steps=96), out="run", resume=True, **QUIET)
    assert len(logged(tmp_path)) == 2


def test_a_run_that_starts_logging_late_sends_its_earlier_rows(tmp_path):
    fit(Drift(total_steps=32), "CartPole-v1", "run", **QUIET)
    fit(Drift(), out="run", resume=True, wandb="robots", **QUIET)
    assert [row["_step"] for row in logged(tmp_path)[0][1]] == [16, 32, 48, 64]


def test_a_sweeps_members_are_one_group(tmp_path):
    result = sweep(Drift(), "CartPole-v1", {"rate": [1, 2]}, 1, wandb="robots", confirm_seeds=0, out="s", **QUIET)
    starts = sorted(logged(tmp_path), key=lambda start: start[0].display_name)
    assert len({run.run_group for run, *_ in starts}) == 1 and starts[0][0].run_group.startswith("s-")
    assert [(values_of(run.config.update)["rate"], len(rows)) for run, rows, _ in starts] == [(1, 4), (2, 4)]
    assert [summary["eval_return_mean"] for *_, summary in starts] == result.scores.ravel().tolist()


def test_the_run_outlives_its_logger():
    others = set(psutil.Process().children())

    def kill_the_service(row):
        for child in set(psutil.Process().children()) - others if row["env_steps"] == 16 else ():
            child.kill()
            child.wait()

    with pytest.warns(UserWarning, match="W&B failed"):
        result = fit(Drift(), "CartPole-v1", "run", wandb="robots", callback=kill_the_service, **QUIET)
    assert json.loads((result.folder / "summary.json").read_text())["env_steps"] == 64


def test_a_bad_project_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="PROJECT or ENTITY/PROJECT"):
        fit(Drift(), "CartPole-v1", "run", wandb="a/b/c", **QUIET)
    assert not (tmp_path / "run").exists()
