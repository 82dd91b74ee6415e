"""What a job is told to install."""

from importlib import metadata

import pytest
from packaging import markers
from packaging.requirements import Requirement

from launch import requirements
from trainer.config import Config


def wanted(config=None):
    lines = requirements.job_requirements([config or Config()], wandb=False)
    found = {requirement.name: requirement for requirement in map(Requirement, lines)}
    assert len(found) == len(lines)
    return found


def pinned(requirement):
    return [specifier.operator for specifier in requirement.specifier] == ["=="]


@pytest.fixture(params=["checkout", "installed"], autouse=True)
def origin(request, monkeypatch):
    """An installed Tether has only its metadata, where extras are markers too."""
    if request.param == "installed":
        project = requirements._checkout_project()
        lines = list(project["dependencies"])
        for extra, own in project["optional-dependencies"].items():
            lines += [f"{line}{' and' if ';' in line else ';'} extra == '{extra}'" for line in own]
        monkeypatch.setattr(requirements, "_checkout_project", lambda: None)
        monkeypatch.setattr(metadata, "requires", lambda _: lines)


@pytest.fixture
def installed(monkeypatch):
    versions = {"torch": "2.13.0+cpu", "triton": "3.9.0", "liger-kernel": "0.8.7"}

    def version(name):
        if name not in versions:
            raise metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(metadata, "version", version)
    return versions


def test_a_launch_from_a_mac_installs_what_linux_needs(monkeypatch):
    mac = {**markers.default_environment(), "sys_platform": "darwin", "platform_system": "Darwin"}
    monkeypatch.setattr(markers, "default_environment", lambda: dict(mac))
    found = wanted()
    assert {"triton", "liger-kernel"} <= set(found) and not {"vllm", "pytest", "wandb"} & set(found)
    assert not any(requirement.marker for requirement in found.values())


def test_triton_is_left_for_torch_to_choose(installed):
    found = wanted()
    assert str(found["torch"]) == "torch==2.13.0" and pinned(found["liger-kernel"]) and not pinned(found["triton"])


def test_vllm_is_installed_on_request_and_never_beside_a_torch_that_it_has_not_met(installed):
    config = Config()
    config.rollout.sampler = "vllm"
    found = wanted(config)
    assert "vllm" in found and not any(map(pinned, found.values()))
    installed["vllm"] = "0.32.0"
    found = wanted(config)
    assert pinned(found["vllm"]) and pinned(found["torch"])


@pytest.mark.parametrize(
    ("device", "attention", "needed"),
    [("cuda", "flash_attention_3", True), ("auto", "auto", True), ("cuda", "sdpa", False), ("cpu", "auto", False)],
)
def test_a_job_that_could_use_flash_attention_gets_it(device, attention, needed):
    config = Config()
    config.hardware.device, config.hardware.attention = device, attention
    assert ("kernels" in wanted(config)) == needed
