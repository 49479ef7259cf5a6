import re
import sys

import pytest
from machines import H100, fake_machine, install_package
from toys import gym_python

import fenv
from fenv.bridge import devices
from fenv.diagnostics import doctor


def only(monkeypatch, *packages):
    monkeypatch.setattr(doctor, "_is_installed", lambda package: package in packages)


@pytest.mark.simulator("mani_skill")
@pytest.mark.simulator("envpool")
@pytest.mark.simulator("gym-0.23")
def test_every_installed_simulator_makes_a_round_trip(monkeypatch, capsys):
    monkeypatch.setenv("MUJOCO_GL", "egl")  # as many have it; ManiSkill's import then loads the system's Mesa
    is_well, report = fenv.doctor(gym_python("0.23")), capsys.readouterr().out
    assert is_well, report
    tried = re.findall(r"^  (\w+) +JAX on .* (?:dlpack|host) transport", report, re.MULTILINE)
    assert tried == ["bridge", "gymnasium", "envpool", "mani_skill", "gym"]
    assert re.search(r"(?s)jaxlib +0\..*Devices.*jax +\w+:0.*torch +cpu.*Vulkan +\w.*PREALLOCATE=", report)


@pytest.mark.simulator("isaaclab")
def test_isaac_lab_makes_a_round_trip(monkeypatch, capsys):
    only(monkeypatch, "isaaclab")
    assert fenv.doctor()
    assert re.search(r"isaaclab +JAX on .* dlpack transport", capsys.readouterr().out)


@pytest.mark.slow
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


@pytest.fixture
def report(monkeypatch, tmp_path, capsys):
    """The doctor's problems on a made-up machine, as subject: (cause, fix). JAX and torch see only `devices`."""

    def run(gpu, *, plugins=(13,), plugin_version=None, torch_cuda="13.0", devices="cuda:0", packages=()):
        fake_machine(monkeypatch, tmp_path, gpu, plugins, plugin_version)
        install_package(tmp_path, "torch", version=f"cuda = {torch_cuda!r}")
        for package in packages:
            install_package(tmp_path, package)
        for package in ("torch", *packages):
            monkeypatch.delitem(sys.modules, package, raising=False)
        only(monkeypatch, "jax", "torch", *packages)
        monkeypatch.setattr(doctor, "_probe", lambda name, *_: (True, devices if "devices" in name else "ran"))
        is_well, run.text = fenv.doctor(), capsys.readouterr().out
        found = re.findall(r"^  (\S.*?) +PROBLEM: (.*)\n +Fix: (.*)", run.text, re.MULTILINE)
        assert is_well == (not found)
        return {subject: (cause, fix) for subject, cause, fix in found}

    return run


def test_a_working_gpu_machine_has_no_problem(report):
    assert report(H100) == {}
    assert re.search(r"NVIDIA GPU +NVIDIA H100, driver 580\n(?s:.*)CUDA +13 for JAX and torch\n", report.text)


def test_a_hidden_gpu_is_no_problem(report):
    assert report(H100 | {"visible": ""}, devices="cpu") == {}
    assert "hidden by CUDA_VISIBLE_DEVICES" in report.text


def test_a_missing_driver_is_one_problem(report):
    ((subject, (cause, fix)),) = report({}, devices="cpu").items()
    assert (subject, cause) == ("NVIDIA GPU", "no NVIDIA driver answers (nvidia-smi says: NVIDIA-SMI has failed)")
    assert fix.startswith("Install NVIDIA's driver 580 or later")


def test_an_old_driver_stops_both_libraries_but_suits_cuda_12(report):
    old = H100 | {"driver_version": "550.54.15"}
    problems = report(old, devices="cpu")
    assert list(problems) == ["jax", "torch"]
    for cause, fix in problems.values():
        assert cause.endswith("CUDA 13 needs NVIDIA driver 580 or later, and this one is 550")
        assert fix.startswith('Update the driver. Or use CUDA 12: pip install "jax[cuda12]"')
    assert report(old, plugins=(12,), torch_cuda="12.8") == {}


def test_builds_without_cuda(report):
    problems = report(H100, plugins=(), torch_cuda=None, devices="cpu")
    assert problems["jax"][0] == "cpu. It does not use the GPU: JAX's CUDA plugin is not installed"
    assert problems["jax"][1].startswith('Run pip install "jax[cuda13]==')
    assert problems["torch"][0] == "cpu. It does not use the GPU: this build of torch has no CUDA"


def test_a_missing_plugin_follows_torchs_cuda(report):
    problems = report(H100, plugins=(), torch_cuda="12.8", devices="cpu")
    assert problems["jax"][1].startswith('Run pip install "jax[cuda12]==')


def test_a_stale_plugin_is_a_problem_though_jax_is_on_the_gpu(report):
    ((subject, (cause, fix)),) = report(H100, plugins=(12,), plugin_version="0.1", torch_cuda="12.8").items()
    assert (subject, cause.partition(",")[0]) == ("jax", "cuda:0. JAX's CUDA plugin is 0.1")
    assert "jax[cuda12]==" in fix


def test_two_cuda_majors(report):
    ((subject, (cause, fix)),) = report(H100, torch_cuda="12.8").items()
    assert (subject, cause.partition(".")[0]) == ("CUDA", "12 for torch, 13 for JAX")
    assert '"jax[cuda13]" with "torch>=2.11"' in fix


def test_missing_downloads(report, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    ((subject, (_, fix)),) = report(H100, packages=("mani_skill",)).items()
    assert subject == "GPU PhysX"
    assert fix.endswith(f"copy its ~/.sapien/physx to {tmp_path}/.sapien/physx.")

    (tmp_path / ".sapien/physx/105.1").mkdir(parents=True)
    (tmp_path / ".sapien/physx/105.1/libPhysXGpu_64.so").touch()
    assert report(H100, packages=("mani_skill",)) == {}


def test_preallocation_is_a_problem_only_with_a_gpu(report, monkeypatch):
    monkeypatch.setenv(devices.PREALLOCATE, "true")
    assert report(H100)["JAX"] == ("reserves 75% of each GPU, which can starve a simulator", devices.MEMORY_ADVICE)
    assert report(None, devices="cpu") == {}
