"""Several devices, and several processes on this machine. Each case runs in processes of its own."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
from paths import SUPPORT

from fenv_agents.storage import checkpoints

ENVIRONMENT = os.environ | {
    "JAX_PLATFORMS": "cpu",
    "PYTHONPATH": os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")]),
}


def start(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(*processes, seconds=600):
    try:
        return [(*process.communicate(timeout=seconds), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.slow
def test_two_devices_match_one(tmp_path):
    ((output, errors, status),) = finish(start("-m", "scaling_cases", "devices", tmp_path))
    assert status == 0, errors
    assert output.split() == ["update", "run", "sweep"]


@pytest.mark.slow
def test_two_processes_train_native_and_bridged_envs_to_identical_weights(tmp_path):
    address = free_address()
    results = finish(*(start("-m", "scaling_cases", "processes", tmp_path / str(i), address, i) for i in range(2)))
    assert [status for *_, status in results] == [0, 0], [errors for _, errors, _ in results]
    first, second = (json.loads(output.splitlines()[-1]) for output, *_ in results)
    for kind in ("native", "bridged"):
        assert first[kind]["weights"] == second[kind]["weights"]
        assert json.loads((tmp_path / "0" / kind / "summary.json").read_text())["env_steps"] == 256
    assert not (tmp_path / "1").exists()
    # One simulator's episodes last 2 steps and the other's 4, so each update ends 8 and 4.
    assert first["bridged"]["episodes"] == [12] * 8
    assert first["bridged"]["seeds"] != second["bridged"]["seeds"]


@pytest.mark.slow
def test_a_lost_process_ends_the_other_and_the_run_resumes(tmp_path):
    def launch(*flags):
        common = f"-m fenv_agents train Pendulum-v1 --resume --coordinator {free_address()} --num-processes 2"
        sizes = "--hidden-sizes 4 --num-envs 4 --num-epochs 1 --eval-episodes 1 --checkpoint-seconds 0"
        return [start(*common.split(), *sizes.split(), "--out", tmp_path, "--process-id", i, *flags) for i in range(2)]

    leader, follower = launch("--total-steps", "1e9")
    while not checkpoints.finished(tmp_path / "checkpoints") and leader.poll() is None and follower.poll() is None:
        time.sleep(0.1)
    follower.kill()
    (_, errors, status), _ = finish(leader, follower, seconds=120)
    assert status == 1 and "start them all again with --resume" in errors, errors

    saved = checkpoints.newest(tmp_path / "checkpoints").env_steps
    results = finish(*launch("--total-steps", saved + 512))
    assert [status for *_, status in results] == [0, 0], results
    assert f"at step {saved:,}" in results[0][1]
    assert json.loads((tmp_path / "summary.json").read_text())["env_steps"] == saved + 512


@pytest.mark.simulator("gymnasium")
def test_a_simulator_is_refused_on_two_devices_of_one_process(tmp_path):
    command = "-m fenv_agents train gymnasium/CartPole-v1 --data-parallel --cpu-devices 2"
    ((_, errors, status),) = finish(start(*command.split(), cwd=tmp_path))
    assert status == 1 and "Start one process for each device" in errors
