"""Training into a run folder: logs, evaluations, checkpoints, and resuming after every kind of stop."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from agent_toys import QUIET, SMALL, Matching, SignOnly, Stop, assert_same_run, rows_in, stop_at
from stored import edit_config
from toys import Counter, CounterSimulator, count_compilations, looping

import fenv
from fenv_agents import PPO, fit, load_policy
from fenv_agents.cli import main
from fenv_agents.storage import checkpoints, runs
from fenv_agents.training.scoring import evaluation_key

pytestmark = pytest.mark.slow

# With annealing, both normalisers, a memory, and episodes that span updates.
SETTINGS = {"num_envs": 4, "num_steps": 32, "num_epochs": 2, "num_minibatches": 2, "memory_size": 4}
PENDULUM = PPO(**SETTINGS, hidden_sizes=(8,), total_steps=1280, learning_rate=1e-3, gamma=0.95)


def command_line(*arguments):
    return subprocess.Popen([sys.executable, "-m", "fenv_agents", *arguments])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Evaluations end a chunk, so this run has checkpoints at 640 and 1280."""
    return fit(PENDULUM, "Pendulum-v1", tmp_path_factory.mktemp("run"), eval_every=640, checkpoint_seconds=0, **QUIET)


def resume(folder, ppo=PENDULUM, **options):
    return fit(ppo, "Pendulum-v1", folder, resume=True, **{"eval_every": 640, **QUIET, **options})


@pytest.fixture
def halfway(tmp_path):
    with pytest.raises(Stop):
        resume(tmp_path / "run", callback=stop_at(640), checkpoint_seconds=0)
    return tmp_path / "run"


def test_half_a_run_and_a_new_process_equal_the_whole_bit_for_bit(unbroken, halfway):
    command = ["train", "--out", halfway, "--resume"]
    assert command_line(*command).wait() == 0
    assert_same_run(halfway, unbroken.folder)
    assert (
        json.loads((halfway / "summary.json").read_text())["eval_return_mean"] == unbroken.summary["eval_return_mean"]
    )


def test_resuming_a_finished_run_says_that_nothing_is_trained(unbroken, tmp_path, capsys):
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    again = resume(folder, progress=True)
    assert "no steps left" in capsys.readouterr().err
    assert again.summary["eval_return_mean"] == unbroken.summary["eval_return_mean"]


def test_resuming_compiles_nothing_and_drops_the_rows_after_the_checkpoint(unbroken, halfway):
    with (halfway / "metrics.csv").open("a") as file:
        file.write((unbroken.folder / "metrics.csv").read_text().splitlines(keepends=True)[6] + "89")
    resume(shutil.copytree(halfway, halfway.with_name("warm-up")))
    with count_compilations() as compiled:
        resume(halfway)
    assert not compiled
    assert_same_run(halfway, unbroken.folder)


@pytest.mark.parametrize("damage", ["truncated", "altered"])
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(unbroken, tmp_path, damage, monkeypatch):
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    if damage == "truncated":
        for path in (folder / "checkpoints" / "1280").rglob("d/*"):
            path.write_bytes(path.read_bytes()[:20])
    else:
        arrays = checkpoints.newest(folder / "checkpoints").arrays
        true_sum = checkpoints._checksum(arrays)
        shutil.rmtree(folder / "checkpoints" / "1280")
        with monkeypatch.context() as patch:
            patch.setattr(checkpoints, "_checksum", lambda _: true_sum)
            checkpoints.save(
                folder / "checkpoints", 1280, arrays | {"state.actor.params.log_std": np.ones(1, np.float32)}
            )
    with pytest.warns(UserWarning, match="1280 is damaged.*Using .*640"):
        resume(folder)
    assert_same_run(folder, unbroken.folder)


def test_a_full_disk_loses_only_the_last_interval(unbroken, halfway, monkeypatch):
    import orbax.checkpoint as ocp

    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left on device"):
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", fail)
        resume(halfway, checkpoint_seconds=0)
    assert {path.name for path in (halfway / "checkpoints").iterdir()} == {"128", "640"}
    resume(halfway)
    assert_same_run(halfway, unbroken.folder)


def test_sigterm_saves_and_kill_loses_only_an_interval(tmp_path):
    ppo, folder = PENDULUM.replace(total_steps=1_000_000), tmp_path / "run"
    with pytest.raises(Stop):
        fit(ppo, "Pendulum-v1", folder, callback=stop_at(128), **QUIET)

    def saved():
        return int(checkpoints.finished(folder / "checkpoints")[-1].name)

    def run_until_it_has_moved_on(has_moved_on, number, seconds):
        command = ["train", "--out", folder, "--resume", "--checkpoint-seconds", seconds]
        with command_line(*command) as process:
            try:
                while process.poll() is None and not has_moved_on():
                    time.sleep(0.02)
                with pytest.raises(FileExistsError, match="Another process is writing"):
                    fit(ppo, "Pendulum-v1", folder, resume=True, **QUIET)
                process.send_signal(number)
                return process.wait(60)
            finally:
                process.kill()

    assert run_until_it_has_moved_on(lambda: saved() > 128, signal.SIGKILL, "0") == -signal.SIGKILL
    lines = len(rows_in(folder))
    assert run_until_it_has_moved_on(lambda: len(rows_in(folder)) > lines, signal.SIGTERM, "600") == 143
    assert int(rows_in(folder)[-1]["env_steps"]) == saved() < 1_000_000

    with pytest.raises(Stop):  # evaluating there ends a chunk there
        fit(ppo, "Pendulum-v1", tmp_path / "unbroken", eval_every=saved(), callback=stop_at(saved()), **QUIET)
    one, other = (checkpoints.newest(path / "checkpoints").arrays for path in (folder, tmp_path / "unbroken"))
    np.testing.assert_equal(one, other)


def test_a_run_can_be_extended_and_records_what_changed(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    assert resume(folder, PENDULUM.replace(total_steps=1536, clip_range=0.1)).summary["env_steps"] == 1536
    assert runs.read(folder).changes == [{"env_steps": 1280, "former": {"total_steps": 1280, "clip_range": 0.2}}]
    assert rows_in(folder)[:10] == rows_in(unbroken.folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden-sizes 9", "hidden_sizes was [8], and is now [9]"),
        ("--num-envs 8", "num_envs was 4, and is now 8"),
        ("--seed 1", "seed was 0"),
        ("CartPole-v1", "env was 'Pendulum-v1'"),
        ("--env-option max_torque=1", "action_space was Box(-2.0"),
        ("newer", "format_version is 5"),
    ],
)
def test_a_change_that_cannot_be_resumed_is_refused_by_name(unbroken, tmp_path, capsys, flags, message):
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    if flags == "newer":
        flags = edit_config(folder, format_version=5) or ""
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert main(["train", "--out", str(folder), "--resume", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_the_step_count_passes_two_to_the_31(tmp_path):
    env, start = looping(Counter(), 7), 2**31 - 100
    ppo = PPO(num_envs=2, num_steps=2, num_minibatches=1, hidden_sizes=(2,), total_steps=start + 1000)
    with pytest.raises(Stop):
        fit(ppo, env, tmp_path, callback=stop_at(4), **QUIET)
    arrays = checkpoints.newest(tmp_path / "checkpoints").arrays
    late = {
        "state.update_count": np.array(start // 4, np.int32),
        "state.actor.normalizers.obs.count": np.array(start, np.float32),
    }
    checkpoints.save(tmp_path / "checkpoints", start, arrays | late)

    result = fit(ppo, env, tmp_path, resume=True, **QUIET)
    assert result.summary["env_steps"] == int(rows_in(tmp_path)[-1]["env_steps"]) == 2_147_484_548
    rates = np.array([float(row["learning_rate"]) for row in rows_in(tmp_path)[1:]])
    np.testing.assert_allclose(rates, 3e-4 * np.arange(250, 0, -1) / ((start + 1000) // 4), rtol=1e-5)
    normalizer = result.state.actor.normalizers["obs"]
    assert normalizer.count >= np.float32(start) and 0 < normalizer.variance < 1 and 0 < normalizer.mean < 1


def test_a_bridged_run_evaluates_in_a_second_simulator_and_says_that_it_restarted(tmp_path):
    def simulator():
        return fenv.bridge.from_simulator(lambda num_envs: CounterSimulator(num_envs, ends_at=5), 4)

    ppo = PPO(num_steps=8, total_steps=128, hidden_sizes=(2,))
    with simulator() as env, pytest.raises(Stop):
        fit(ppo, env, tmp_path, eval_every=32, callback=stop_at(64), **QUIET)
    with simulator() as env, pytest.warns(UserWarning, match="the simulator restarted"):
        result = fit(ppo, env, tmp_path, resume=True, eval_every=32, **QUIET)
    assert result.state.update_count == 4
    # No episode that the stop cut short is reported, or joined to the next.
    assert [(row["episodes"], row["episode_length"], row["eval_length_mean"]) for row in rows_in(tmp_path)] == [
        ("4", "5", "5"),
        ("8", "5", "5"),
    ] * 2


def test_the_best_policy_the_callback_and_tensorboard(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    class Contrary(Matching):
        def step(self, sign, action):
            sign, timestep = super().step(sign, action)
            return sign, timestep.replace(reward=-((action["throttle"][0] - 3) ** 2))

    # The judge pays for the untrained throttle. Slow learning moves steadily away from that, so
    # the best policy is an early one.
    rows, judge = [], looping(Contrary())
    ppo = SMALL.replace(total_steps=2560, learning_rate=1e-3, actor_encoder=SignOnly())
    options = {"eval_every": 500, "eval_env": judge, "eval_episodes": 50, "progress": False}
    result = fit(ppo, looping(Matching()), tmp_path, callback=rows.append, tensorboard=True, **options)
    assert [row["env_steps"] for row in rows] == list(range(256, 2561, 256))
    scores = {row["env_steps"]: row["eval_return_mean"] for row in rows if "eval_return_mean" in row}
    assert list(scores) == [512, 1024, 1536, 2048, 2560]
    assert max(scores.values()) > result.summary["eval_return_mean"] + 0.1

    with pytest.raises(ValueError, match="'SignOnly', and a run folder holds no code"):
        load_policy(tmp_path)
    best = load_policy(tmp_path, best=True, actor_encoder=SignOnly())
    key = evaluation_key(0)
    assert fenv.evaluate(judge, best, key, 50).returns.mean() == pytest.approx(max(scores.values()), abs=1e-5)

    (path,), logged = (tmp_path / "tensorboard").iterdir(), {}
    data = path.read_bytes()
    while data:  # a record is its length, a checksum, an event and a checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged.update((event.step, one.simple_value) for one in event.summary.value if one.tag == "eval_return_mean")
    assert logged == pytest.approx(scores)


def test_a_new_best_replaces_one_from_a_later_step(tmp_path):
    for env_steps, score in [(5000, 1.0), (4000, 2.0)]:
        checkpoints.save(tmp_path, env_steps, {"score": np.array(score)}, keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["4000"]
