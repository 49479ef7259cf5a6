"""`describe_devices`, and the choice of CUDA that `make train` makes, on made-up machines."""

import os
import shutil
import subprocess
import sys
import types
import venv

import jax
import pytest
from machines import H100, fake_machine, install_package, write_nvidia_smi
from paths import ROOT
from toys import CounterSimulator, bridged_counter

import fenv

CARTPOLE = fenv.make("CartPole-v1")
OnCuda = type("OnCuda", (CounterSimulator,), {"torch_device": "cuda:0"})
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """JAX is on the CPU, even where the tests have a GPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: jax.devices("cpu")[:1])
    monkeypatch.setattr("fenv.bridge.devices.leave_memory_for", lambda *devices: None)
    return lambda *arguments: fake_machine(monkeypatch, tmp_path, *arguments)


@pytest.mark.parametrize("gpu", [None, H100 | {"visible": ""}, H100 | {"visible": "-1"}])
def test_without_a_visible_gpu_there_is_no_warning(machine, gpu):
    machine(gpu)
    assert fenv.describe_devices(CARTPOLE) == "JAX on cpu"
    for transport, used in {"auto": "dlpack", "host": "host"}.items():
        with bridged_counter(transport=transport) as (env, _):
            wrapped = fenv.wrappers.FlattenObservation(env)
            assert fenv.describe_devices(wrapped) == f"JAX on cpu, simulator on cpu, {used} transport"


@pytest.mark.parametrize(
    ("gpu", "plugins", "version", "message"),
    [
        (H100, [], None, r"GPU \(NVIDIA H100\) but JAX is on the CPU.*plugin is not installed.*jax\[cuda1[23]\]"),
        (H100, [13], "0.1", r'plugin is 0.1, but jaxlib is .*pip install "jax\[cuda13\]==0'),
        (H100 | {"driver_version": "535.1"}, [13], None, r"driver 580 or later, and this one is 535.*jax\[cuda12\]"),
        (H100 | {"driver_version": "470.1"}, [12], None, r"driver 525 or later, and this one is 470.*driver\.$"),
        (H100 | {"compute_cap": "7.0"}, [13], None, r"capability 7.5, and this GPU has 7.0. Fix: Use CUDA 12"),
        (H100 | {"compute_cap": "3.7"}, [13], None, r"this GPU has 3.7. Fix: Use the CPU"),
        ({"name": "Tesla K80", "driver_version": "460.3"}, [], None, r"Tesla K80.*this one is 460"),
        ({}, [13], None, r"no NVIDIA driver answers \(nvidia-smi says: NVIDIA-SMI has failed\).*--gpus all"),
    ],
)
def test_an_unused_gpu_gets_its_cause_and_fix(machine, gpu, plugins, version, message):
    machine(gpu, plugins, version)
    with pytest.warns(RuntimeWarning, match=message):
        assert fenv.describe_devices(CARTPOLE) == "JAX on cpu"


@pytest.mark.parametrize(("platforms", "cause"), [("cpu", "JAX_PLATFORMS is cpu"), (None, "plugin did not start")])
def test_a_working_driver_and_plugin_leave_two_causes(machine, monkeypatch, platforms, cause):
    machine(H100, [13])
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_platforms": platforms})
    with pytest.warns(RuntimeWarning, match=cause):
        fenv.describe_devices(CARTPOLE)


def test_a_cuda_simulator_beside_a_cpu_jax_is_told_of_the_copies(machine):
    machine(H100)
    with bridged_counter(kind=OnCuda) as (env, _), pytest.warns(RuntimeWarning, match="copied through the host"):
        assert fenv.describe_devices(env) == "JAX on cpu, simulator on cuda, host transport"


@pytest.fixture
def on_two_gpus(machine, monkeypatch):
    card = type("Card", (types.SimpleNamespace,), {"__str__": lambda self: "cuda:0"})(
        platform="gpu", device_kind="H100"
    )
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [card, card])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def test_jax_on_gpus(machine, on_two_gpus):
    machine(H100, [12], f"{jax.__version__}.dev20260101")
    with bridged_counter(kind=OnCuda) as (env, _):
        assert fenv.describe_devices(env) == "JAX on 2 x cuda (H100), simulator on cuda, dlpack transport"
    with bridged_counter() as (env, _):
        assert fenv.describe_devices(env) == "JAX on 2 x cuda (H100), simulator on cpu, host transport"
    with jax.default_device(jax.devices("cpu")[0]), pytest.warns(RuntimeWarning, match="default device is set"):
        assert fenv.describe_devices(CARTPOLE) == "JAX on cpu"


@pytest.mark.parametrize(
    ("plugins", "version", "message"),
    [
        ([12], "0.1", r'plugin is 0.1, but jaxlib is .*pip install "jax\[cuda12\]==0'),
        ([13], "0.1", r'plugin is 0.1, but jaxlib is .*pip install "jax\[cuda13\]==0'),
        ([12, 13], None, "plugins for CUDA 12 and 13"),
    ],
)
def test_plugins_are_checked_though_jax_is_on_the_gpu(machine, on_two_gpus, plugins, version, message):
    machine(H100, plugins, version)
    with pytest.warns(RuntimeWarning, match=message):
        fenv.describe_devices(CARTPOLE)


@pytest.mark.parametrize(
    ("gpu", "installed", "requirements"),
    [
        (H100, None, '"jax[cuda13]" --editable .'),
        (H100, "plugin", '"jax[cuda12]" --editable .'),
        (H100 | {"driver_version": "550.1"}, "torch", '"jax[cuda12]" --editable .'),
        (H100 | {"driver_version": "550.1"}, None, "--editable ."),
        ({}, None, "--editable ."),
    ],
)
def test_make_train_installs_a_cuda_that_suits_the_driver_and_the_venv(gpu, installed, requirements, tmp_path):
    write_nvidia_smi(tmp_path, gpu)
    for name in ("Makefile", "pyproject.toml", "fenv"):
        (tmp_path / name).symlink_to(ROOT / name)
    if installed:
        venv.create(tmp_path / ".venv", symlinks=True)
        (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    if installed == "plugin":
        (metadata := packages / "jax_cuda12_plugin-0.7.2.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: jax-cuda12-plugin\nVersion: 0.7.2\n")
    if installed == "torch":
        install_package(packages, "torch", version="cuda = '12.8'")
    command = [shutil.which("make"), "--dry-run", "train", f"PYTHON={sys.executable}"]
    plan = subprocess.check_output(command, cwd=tmp_path, env={"PATH": f"{tmp_path}:{os.defpath}"}, text=True)
    assert [line.partition(".venv ")[2] for line in plan.splitlines() if "--editable" in line] == [requirements]
