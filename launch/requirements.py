"""What a job installs: Tether's dependencies, at the versions installed here, so that what was tried is what runs."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from trainer.config import Config

DISTRIBUTION = "tether-rl"
ROOT = Path(__file__).resolve().parent.parent  # a checkout, or site-packages


def job_requirements(configs: list[Config], *, wandb: bool) -> list[str]:
    extras = {"wandb"} if wandb or any(config.wandb.mode in ("online", "offline") for config in configs) else set()
    if any(config.hardware.optimizer == "paged_8bit" or config.adapter.name == "qlora" for config in configs):
        extras.add("bitsandbytes")
    return [_pinned(Requirement(line)) for line in _declared(extras)]


def own_version() -> str:
    project = _checkout_project()
    return project["version"] if project else metadata.version(DISTRIBUTION)


def _checkout_project() -> dict | None:
    """In a checkout, pyproject.toml may be newer than the installed metadata."""
    file = ROOT / "pyproject.toml"
    project = tomllib.loads(file.read_text(encoding="utf-8")).get("project", {}) if file.exists() else {}
    return project if project.get("name") == DISTRIBUTION else None


def _declared(extras: set[str]) -> list[str]:
    if project := _checkout_project():
        optional = project["optional-dependencies"]
        return [*project["dependencies"], *(line for extra in sorted(extras) for line in optional[extra])]
    return [
        line.partition(";")[0]
        for line in metadata.requires(DISTRIBUTION) or []
        if (marker := Requirement(line).marker) is None or any(marker.evaluate({"extra": extra}) for extra in extras)
    ]


def _pinned(requirement: Requirement) -> str:
    try:
        version = Version(metadata.version(requirement.name))
    except metadata.PackageNotFoundError:
        return str(requirement)
    if version.is_prerelease:  # a nightly or a source build is on no index
        return str(requirement)
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}=={version.public}"  # without +cpu: the job wants the index's CUDA build
