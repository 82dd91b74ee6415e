"""A job installs Tether's dependencies at the versions that are installed here, so that what was tried is what runs."""

import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from trainer.cli import ROOT
from trainer.config import Config
from trainer.config.endpoint import ServerConfig
from trainer.config.reward import JUDGE

DISTRIBUTION = "tether-rl"
JOB_PLATFORM = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "platform_machine": "x86_64"}
FOLLOWS_TORCH = ("triton",)  # A CUDA build of torch asks for its own version, which need not be the one here.


def job_requirements(configs: list[Config], *, wandb: bool) -> list[str]:
    extras = {"wandb"} if wandb or any(config.wandb.mode in ("online", "offline") for config in configs) else set()
    extras |= {name for config in configs for name in config.track.to}
    if any(config.hardware.optimizer == "paged_8bit" or config.adapter.name == "qlora" for config in configs):
        extras.add("bitsandbytes")
    if any(config.hardware.device != "cpu" and config.hardware.attention != "sdpa" for config in configs):
        extras |= {"flash-attn-2", "flash-attn-3"}
    if any(config.rollout.sampler == "vllm" for config in configs):
        extras.add("vllm")
    if any(one.similarity == "embedding" for config in configs for one in config.eval.every_set().values()):
        extras.add("embedding")
    if any("reasoning_gym" in _set_names(config) for config in configs):
        extras.add("reasoning-gym")
    if any(map(servers, configs)):
        extras.add("openai")
    # vLLM dictates the versions of torch and others, so the local versions count only if vLLM is installed too.
    tried = "vllm" not in extras or _installed("vllm")
    return [_pinned(requirement) if tried else str(requirement) for requirement in _declared(extras)]


def servers(config: Config) -> dict[str, ServerConfig]:
    """Give the sections of the servers that the job will ask, by name."""
    used = {"endpoint": config.endpoint.url, "judge": config.reward.uses(JUDGE)}
    return {name: getattr(config, name) for name in used if used[name]}


def _set_names(config: Config) -> set[str | None]:
    stages = (stage.data.get("name") for stage in config.curriculum.stages)
    return {config.data.name, *stages, *(one.name for one in config.eval.every_set().values())}


def own_version() -> str:
    project = _checkout_project()
    return project["version"] if project else metadata.version(DISTRIBUTION)


def _checkout_project() -> dict | None:
    """Read the project from a checkout's pyproject.toml, which may be newer than the installed metadata."""
    file = ROOT / "pyproject.toml"
    project = tomllib.loads(file.read_text(encoding="utf-8")).get("project", {}) if file.exists() else {}
    return project if project.get("name") == DISTRIBUTION else None


def _declared(extras: set[str]) -> list[Requirement]:
    """Return the requirements that apply on the job's machine, whatever this one is, without their markers."""
    if project := _checkout_project():
        optional = project["optional-dependencies"]
        lines = [*project["dependencies"], *(line for extra in sorted(extras) for line in optional[extra])]
    else:
        lines = metadata.requires(DISTRIBUTION) or []
    applying = [
        line.partition(";")[0].strip()
        for line in lines
        if (marker := Requirement(line).marker) is None
        or any(marker.evaluate({**JOB_PLATFORM, "extra": extra}) for extra in ("", *extras))
    ]
    return [Requirement(line) for line in dict.fromkeys(applying)]


def _installed(name: str) -> Version | None:
    try:
        return Version(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


def _pinned(requirement: Requirement) -> str:
    version = None if requirement.name in FOLLOWS_TORCH else _installed(requirement.name)
    if version is None or version.is_prerelease:  # A nightly or a source build is on no index.
        return str(requirement)
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}=={version.public}"  # Without +cpu, the job gets the index's CUDA build.
