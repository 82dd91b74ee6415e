"""Ask the NVIDIA driver which GPUs the machine has, and find the build of torch that suits them.

`make install` runs this module to install that build, so it imports only the standard library.
"""

import glob
import subprocess
import sys
from typing import NamedTuple

DEVICE_FILES = "/dev/nvidia[0-9]*"
TORCH, TRITON = "2.13.0", "3.7.1"  # The CUDA builds of this torch require exactly this Triton.
INDEX = "https://download.pytorch.org/whl"


class Build(NamedTuple):
    tag: str
    driver: int  # This is the oldest driver that runs the build.
    capabilities: range  # The build has code for these compute capabilities, where 90 stands for 9.0.


# The first build that fits is taken. PyPI has the first one.
BUILDS = (Build("cu130", 580, range(75, 130)), Build("cu126", 525, range(50, 100)), Build("cu129", 525, range(75, 130)))


class UnusableGpu(Exception):
    """No build of torch can use the machine's GPUs. The message says why, and what to do."""


def suitable_build() -> Build | None:
    """Return the build for the machine's GPUs, or None if it has none."""
    drivers = _query("driver_version")
    if not drivers:
        return None
    driver, oldest = int(drivers[0].partition(".")[0]), min(build.driver for build in BUILDS)
    if driver < oldest:
        raise UnusableGpu(f"the NVIDIA driver {drivers[0]} is too old for torch; update it to {oldest} or later")
    capabilities = sorted(set(_query("compute_cap")))  # Old drivers do not know this field.
    for build in BUILDS:
        if driver >= build.driver and all(int(one.replace(".", "")) in build.capabilities for one in capabilities):
            return build
    raise UnusableGpu(
        f"no build of torch {TORCH} has code for compute capability {' and '.join(capabilities)}; install one that "
        "suits the GPU that you mean to use, and choose that GPU with CUDA_VISIBLE_DEVICES"
    )


def _query(field: str) -> list[str]:
    """Return this field of each GPU. A cluster's nodes often have nvidia-smi without having a GPU."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except OSError:
        return []
    except subprocess.TimeoutExpired:
        raise UnusableGpu("nvidia-smi does not answer; restart the machine") from None
    if "version mismatch" in done.stdout + done.stderr:
        raise UnusableGpu("the NVIDIA driver was updated while it was loaded; restart the machine")
    if "NVML" in done.stdout + done.stderr and glob.glob(DEVICE_FILES):
        raise UnusableGpu(f"nvidia-smi says {(done.stdout + done.stderr).strip()!r}; restart the container or machine")
    return [] if done.returncode else [value for value in done.stdout.split() if value[0].isdigit()]


def exact_requirement(build: Build) -> list[str]:
    """Return pip's arguments for this build. They also replace another build of the same release."""
    return [f"torch=={TORCH}+{build.tag}", "--index-url", f"{INDEX}/{build.tag}"]


def install_arguments() -> list[str]:
    build = suitable_build()
    if build is None:  # A CPU build names no Triton, and the tests should compile the kernels as a GPU's build would.
        return [f"torch=={TORCH}", f"triton=={TRITON}; sys_platform == 'linux'"]
    return [f"torch=={TORCH}"] if build is BUILDS[0] else exact_requirement(build)


if __name__ == "__main__":
    try:
        sys.exit(subprocess.call([sys.executable, "-m", "pip", "install", *install_arguments()]))
    except UnusableGpu as error:
        sys.exit(f"error: {error}. `make install TORCH=torch=={TORCH}` installs regardless")
