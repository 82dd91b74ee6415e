"""The kernels that a run of Qwen2.5-Math-1.5B's shape takes here. It fails if a GPU has to do with slower ones."""

from __future__ import annotations

import argparse
import logging
import sys
from importlib import metadata
from pathlib import Path

import torch
from packaging.requirements import Requirement

from benchmarks.synthetic import REAL, SMALL, add_options, configure
from trainer.kernels.choice import choose_kernels, describe_kernels
from trainer.system.hardware import resolve_hardware, wants_gpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    options = parser.parse_args()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("trainer").setLevel(logging.INFO)
    size = SMALL if options.tiny else REAL
    config = configure(options, size, Path()).hardware
    device = torch.device("cuda" if wants_gpu(config) else "cpu")
    offered = resolve_hardware(config, device)
    hardware = choose_kernels(config, offered, size.config)
    kernels = describe_kernels(hardware)
    replaced = kernels["replaced"] + ["attend"] * (hardware.attention != offered.attention)
    print(f"Back end: {kernels['backend']}, in {hardware.precision}")
    print(f"Attention: {hardware.attention} (asked for: {config.attention})")
    print(f"Replaced after failing their check: {', '.join(replaced) or 'none'}")
    due = device.type == "cuda" and config.kernels == "auto" and torch.cuda.get_device_capability()[0] >= 8
    if replaced or (due and kernels["backend"] != "triton"):
        sys.exit("error: a run here would take slower kernels than it should; the warnings say why")
    if kernels["backend"] == "triton" and (pin := unmet_triton_pin()):
        sys.exit(f"error: torch needs {pin}, and the kernels were compiled with another; run `pip install '{pin}'`")


def unmet_triton_pin() -> str | None:
    """Return torch's requirement on Triton, if the installed one does not meet it. A CPU build has none."""
    for pin in map(Requirement, metadata.requires("torch") or []):
        if pin.name == "triton" and not pin.specifier.contains(metadata.version("triton"), prereleases=True):
            return f"triton{pin.specifier}"
    return None


if __name__ == "__main__":
    main()
