import re
import sys

import pytest
from toys import gym_python

import fenv
from fenv.bridge import devices
from fenv.diagnostics import doctor


def only(monkeypatch, *packages):
    monkeypatch.setattr(doctor, "_is_installed", lambda package: package in packages)


@pytest.mark.simulator("mani_skill")
@pytest.mark.simulator("envpool")
@pytest.mark.simulator("gym-0.23")
def test_every_installed_simulator_makes_a_round_trip(capsys):
    is_well, report = fenv.doctor(gym_python("0.23")), capsys.readouterr().out
    assert is_well, report
    tried = re.findall(r"^  (\w+) +(?:dlpack|host) transport between .* ms", report, re.MULTILINE)
    assert tried == ["bridge", "gymnasium", "envpool", "mani_skill", "gym"]
    assert re.search(r"(?s)jaxlib +0\..*Devices.*jax +\w+:0.*torch +cpu.*Vulkan +\w.*PREALLOCATE=", report)


@pytest.mark.simulator("isaaclab")
def test_isaac_lab_makes_a_round_trip(monkeypatch, capsys):
    only(monkeypatch, "isaaclab")
    assert fenv.doctor()
    assert re.search(r"isaaclab +dlpack transport", capsys.readouterr().out)


def test_a_crash_and_an_error_are_reported_with_their_fixes(monkeypatch, tmp_path, capsys):
    (tmp_path / "envpool.py").write_text("import os; os.write(2, b'bad luck'); os._exit(7)")
    (tmp_path / "sapien.py").write_text("raise RuntimeError('no driver')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "_HERE", ("envpool",))
    monkeypatch.delitem(sys.modules, "envpool", raising=False)
    only(monkeypatch, "envpool", "mani_skill")
    assert not fenv.doctor()
    report = capsys.readouterr().out
    assert re.search(r"Vulkan +PROBLEM.*\n +Fix: no driver", report)
    assert re.search(r"envpool +PROBLEM: .*status 7\. bad luck\n +Fix: pip install", report)
    assert report.endswith("2 problems found.\n")


def test_an_unused_gpu_and_preallocation_are_problems(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_machine_has_gpu", lambda: True)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv(devices.PREALLOCATE, "true")
    only(monkeypatch, "jax")
    assert not fenv.doctor()
    report = capsys.readouterr().out
    assert re.search(r"has an NVIDIA GPU\n +Fix: .*jax\[cuda", report)
    assert re.search(r"reserves 75%.*\n +Fix: Set XLA_PYTHON_CLIENT_PREALLOCATE=false", report)
