"""The build of torch for a machine, and the errors for a GPU that torch cannot use. nvidia-smi is a stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rewards.errors import UserError
from tests.parts import configure, results, run
from trainer.config import HardwareConfig
from trainer.runs.beginning import plan_runtime
from trainer.system import gpus
from trainer.system.hardware import wants_gpu

ROOT = Path(__file__).parents[2]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(driver, *capabilities, status=0):
        tool = tmp_path / "nvidia-smi"
        tool.write_text(
            f"#!/bin/sh\ncase $1 in *compute_cap) printf '%s\\n' {' '.join(capabilities)};; *) echo '{driver}';; esac\n"
            f"exit {status}\n"
        )
        tool.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return set_up


@pytest.mark.parametrize(
    ("driver", "capabilities", "build"),
    [
        ("580.65.06", ["9.0"], ""),
        ("590.44", ["12.0", "7.5"], ""),
        ("580.65.06", ["7.0"], "+cu126"),
        ("580.65.06", ["9.0", "7.0"], "+cu126"),
        ("535.183.01", ["9.0"], "+cu126"),
        ("570.86", ["10.0"], "+cu129"),
    ],
)
def test_the_build_suits_the_gpu_and_the_driver(machine, driver, capabilities, build):
    machine(driver, *capabilities)
    index = ["--index-url", f"https://download.pytorch.org/whl/{build[1:]}"] if build else []
    assert gpus.install_arguments() == [f"torch=={gpus.TORCH}{build}", *index]


def test_a_gpu_whose_driver_does_not_answer_is_an_error(machine, tmp_path, monkeypatch):
    machine("Failed to initialize NVML: Unknown Error", status=255)
    monkeypatch.setattr(gpus, "DEVICE_FILES", str(tmp_path / "gpu[0-9]*"))
    assert gpus.suitable_build() is None
    (tmp_path / "gpu0").touch()
    with pytest.raises(gpus.UnusableGpu, match="Unknown Error.*restart the container"):
        gpus.suitable_build()


def test_a_machine_without_a_gpu_gets_the_triton_of_a_gpus_torch(machine, tiny):
    machine("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver", status=9)
    assert gpus.install_arguments()[1].startswith(f"triton=={gpus.TRITON}")
    assert plan_runtime(configure(tiny(), "unused", "hardware=auto")).model.hardware.name == "cpu"


def test_the_installer_needs_no_package_and_names_the_remedy(machine):
    machine("470.57", "7.0")
    done = subprocess.run([sys.executable, "-S", "-m", "trainer.system.gpus"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: the NVIDIA driver 470.57 is too old")


@pytest.mark.parametrize(
    ("preset", "reported", "said"),
    [
        ("auto", ["535.183.01", "9.0"], r"run `pip install torch==.*\+cu126 --index-url"),
        ("h100", ["470.57", "8.0"], "update it to 525"),
        ("auto", ["Failed to initialize NVML: Driver/library version mismatch"], "restart the machine"),
        ("auto", ["580.65.06", "7.0", "10.0"], "no build of torch"),
        ("auto", ["580.65.06", "9.0"], "check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_torch_does_not_see_is_an_error(machine, preset, reported, said):
    machine(*reported)
    with pytest.raises(UserError, match=f"{said}.* hardware=cpu"):
        plan_runtime(configure("not/loaded", "unused", f"hardware={preset}"))


def test_a_run_may_hide_the_gpu_and_stays_on_the_cpu_once_begun(machine, tiny, tmp_path, monkeypatch):
    machine("535.183.01", "9.0")
    monkeypatch.setattr("trainer.runs.run.write_report", lambda _: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run(tiny(), tmp_path / "run", "hardware=auto", "train.steps=1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert results(run(tiny(), tmp_path / "run", "hardware=auto"))["step"] == 2


@pytest.mark.parametrize(("gpu", "runs"), [((7, 0), False), ((8, 9), True), ((9, 0), True), ((13, 0), True)])
def test_a_build_without_code_for_the_gpu_is_an_error(machine, monkeypatch, gpu, runs):
    machine("580.65.06", "{}.{}".format(*gpu))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "sm_120", "compute_120"])
    if runs:
        assert wants_gpu(HardwareConfig())
    else:
        pytest.raises(UserError, wants_gpu, HardwareConfig()).match(r"no code for this GPU.*7\.0.*\+cu126")
