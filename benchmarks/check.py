"""`make gpu-check`: test and time Tether on this GPU in bounded time, with no network, and write one report.

Each part is a process with a time limit. This file needs only the standard library, so it can say what is missing.
"""

from __future__ import annotations

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from threading import Event

ROOT = Path(__file__).resolve().parents[1]
TITLE = "# Tether's GPU check"
MINUTES = 17.5
SKIPPED = 77  # A part exits with this status when the machine lacks what it checks, and prints what that is.
GRACE = 5.0  # seconds between asking a part to stop, which lets pytest sum up, and killing it
TAIL = 20_000  # characters of each output
PACKAGES = (
    *("torch", "triton", "liger-kernel", "transformers", "accelerate", "peft", "huggingface-hub", "pytest"),
    *("bitsandbytes", "kernels", "flash-attn", "flash-attn-3", "vllm", "trl"),
)
SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH)(_|$)", re.I)
SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@]+(?=@)")
PROBE = """
import sys, torch
from rewards.errors import UserError
from trainer.config import HardwareConfig
from trainer.system.hardware import refuse_unseen_gpu, wants_gpu
try:
    wants_gpu(HardwareConfig()) or refuse_unseen_gpu()
except UserError as error:
    sys.exit(f"error: {error}")
if not torch.cuda.is_available():
    sys.exit(f"error: torch {torch.__version__} sees no GPU; `make gpu-check ARGS=--tiny` tries the check on a CPU")
gpu, (free, total) = torch.cuda.get_device_properties(0), torch.cuda.mem_get_info(0)
print(f"{gpu.name}, sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}; the first of {torch.cuda.device_count()}")
print(f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free")
"""


@dataclass(frozen=True)
class Part:
    name: str
    arguments: Sequence[str]  # of the interpreter
    seconds: float
    needs: Sequence[str] = ()  # modules
    optional: bool = False  # then it is skipped without them, and else it fails


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # passed, skipped or FAILED
    note: str = ""
    seconds: float = 0.0
    output: str = ""
    messages: str = ""


def plan(tiny: bool, shared: Sequence[str]) -> list[list[Part]]:
    """Stages, in turn. The parts of a stage run side by side, so one that is timed has a stage to itself."""
    core = ("torch", "transformers", "accelerate", "pydantic", "yaml", "psutil")
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    # Compiling the kernels is the slow part, and keeps only the CPU busy.
    workers = ["-p", "xdist.plugin", "-n", "3"] if find_spec("xdist") and (os.cpu_count() or 1) >= 8 else []
    marked = ["-m", "not gpu and not slow" if tiny else "gpu"]
    tests, runs = (*core, "pytest"), (*core, "matplotlib", "rich", "scipy")

    def training(name: str, recipe: str, *extras: str) -> Part:
        arguments = ["-m", "benchmarks.resume", f"--recipe={recipe}", *shared]
        return Part(name, arguments, 180, (*runs, *extras), optional=bool(extras))

    return [
        [] if tiny else [Part("gpu", ["-c", PROBE], 40, core)],
        [
            Part("backend", ["-m", "benchmarks.backend", *shared], 180, core),
            Part("parity", [*pytest, *workers, *marked, "tests/gpu", "-k", "not (vllm or families)"], 180, tests),
            Part("kernels", [*pytest, *workers, "tests/kernels"], 180, (*tests, "triton", "liger_kernel")),
            training("training", "grpo"),
        ],
        # These find Triton's kernels compiled already.
        [
            *(training(name, name) for name in ("quatro", "lag", "plain", "sft", "ddp", "fsdp2")),
            *(training(name, name, "bitsandbytes") for name in ("qlora", "paged_8bit")),
            Part("families", [*pytest, *marked, "tests/gpu/test_families.py"], 180, tests),
        ],
        # vLLM fails to sleep if another process takes memory meanwhile.
        [Part("vllm", [*pytest, "-m", "slow" if tiny else "gpu", "tests/gpu", "-k", "vllm"], 180, ["vllm"], True)],
        [Part("benchmark", ["-m", "benchmarks.gpu", "--alone", *shared], 210, core)],
        [Part("trl", ["-m", "benchmarks.versus", *shared], 240, ("trl", "vllm"), optional=True)],
    ]


def run_part(part: Part, limit: float, environment: dict[str, str], stop: Event) -> Result:
    if missing := [module for module in part.needs if find_spec(module) is None]:
        return Result(part.name, "skipped" if part.optional else "FAILED", f"not installed: {', '.join(missing)}")
    if limit <= 0:
        return Result(part.name, "FAILED", "no time was left; try it with --only, or raise --minutes")
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:  # a killed part cannot remove its models itself
        out, err = Path(scratch, "out"), Path(scratch, "err")
        with out.open("wb") as stdout, err.open("wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, *part.arguments],
                cwd=ROOT,
                env={**environment, "TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        while process.poll() is None and time.monotonic() - started < limit and not stop.wait(0.05):
            pass
        late = process.poll() is None
        _end(process)
        output, messages = (file.read_text(errors="replace") for file in (out, err))
    if process.returncode == SKIPPED:
        return Result(part.name, "skipped", output.strip().rpartition("\n")[2])
    note = ""
    if late:
        note = f"stopped at its limit of {limit:.0f} s; try it with --only, or raise --minutes"
    elif process.returncode:
        note = f"exit status {process.returncode}"
    elif "pytest" in part.arguments and not re.search(r"\d+ passed", output):
        note = "no test ran"
    return Result(part.name, "FAILED" if note else "passed", note, time.monotonic() - started, output, messages)


def _end(process: subprocess.Popen[bytes]) -> None:
    """With its children, which would hold the GPU's memory against the next part."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(GRACE)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_stages(stages: list[list[Part]], minutes: float, tiny: bool, out: Path) -> list[Result]:
    """The report is written again after each part, so that it outlives a check that is killed."""
    scale, deadline, head = minutes / MINUTES, time.monotonic() + 60 * minutes, describe_machine(tiny)
    environment = {name: value for name, value in os.environ.items() if not SECRET_NAME.search(name)}
    environment |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1", "TQDM_DISABLE": "1"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever else the machine has installed
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if tiny else {}
    results = {part.name: Result(part.name, "FAILED", "not run") for stage in stages for part in stage}
    write_report(out, head, list(results.values()))
    stop = Event()
    with ThreadPoolExecutor(max(map(len, stages))) as pool:
        try:
            for stage in stages:
                left = deadline - time.monotonic()
                running = [pool.submit(run_part, p, min(p.seconds * scale, left), environment, stop) for p in stage]
                for result in (future.result() for future in as_completed(running)):
                    print(f"{result.name}: {result.status} in {result.seconds:.0f} s. {result.note}", flush=True)
                    results[result.name] = result
                    write_report(out, head, list(results.values()))
                if "gpu" in results and results["gpu"].status == "FAILED":
                    print(results["gpu"].messages.strip()[-500:], file=sys.stderr)
                    break
        finally:
            stop.set()
    return list(results.values())


def describe_machine(tiny: bool) -> list[str]:
    versions = {name: next((d.version for d in metadata.distributions(name=name)), None) for name in PACKAGES}
    driver = _ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return [
        f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC" + ". A trial on a CPU, which says nothing of a GPU" * tiny,
        f"Commit {_ask('git', 'describe', '--always', '--dirty')}; options: {' '.join(sys.argv[1:]) or 'none'}",
        f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores, NVIDIA driver {driver}",
        ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        f"Not installed: {', '.join(name for name, version in versions.items() if not version) or 'nothing'}",
    ]


def _ask(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=5, check=True)
        return done.stdout.split()[0]
    return "unknown"


def write_report(out: Path, head: list[str], results: list[Result]) -> None:
    verdict = "FAILED" if any(result.status == "FAILED" for result in results) else "passed"
    lines = [f"{TITLE}: {verdict}", "", *(f"- {line}" for line in head), ""]
    lines += ["| Part | Result | Seconds | Note |", "|---|---|---|---|"]
    lines += [f"| {result.name} | {result.status} | {result.seconds:.0f} | {result.note} |" for result in results]
    for result in results:
        if texts := [scrub(text).strip()[-TAIL:] for text in (result.output, result.messages) if text.strip()]:
            lines += ["", f"## {result.name}", *(f"\n````text\n{text}\n````" for text in texts)]
    out.write_text(scrub("\n".join(lines)) + "\n", encoding="utf-8")


def scrub(text: str) -> str:
    """Leave out tokens, the passwords in addresses, and the user's folders."""
    secrets = [value for name, value in os.environ.items() if SECRET_NAME.search(name) and len(value) >= 8]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    for folder, short in ((ROOT, "."), (Path.home(), "~")):
        text = text.replace(f"{folder}/", f"{short}/")
    return SECRET_TEXT.sub("***", text)


def main() -> int:
    names = [part.name for stage in plan(False, []) for part in stage if part.name != "gpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the check itself, on a CPU and a small model")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--minutes", type=float, default=MINUTES, help="in all; each part's limit grows with it")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--hardware", help="as hardware=; by default h100 on a Hopper GPU, else auto")
    parser.add_argument("--kernels", help="as hardware.kernels=")
    parser.add_argument("--lora", action="store_true", help="as adapter=lora, for a GPU of under 40 GB")
    options = parser.parse_args()
    if not 0 < options.minutes < 24 * 60:
        parser.error("--minutes must be above 0, and less than a day")
    if options.out.is_dir() or not options.out.parent.is_dir():
        parser.error("--out must name a file in a folder that exists")
    if options.out.is_file() and options.out.stat().st_size and not options.out.read_bytes().startswith(TITLE.encode()):
        parser.error(f"{options.out} is not a report of this check; name another file with --out")
    shared = [f"--{name}" for name in ("tiny", "lora") if getattr(options, name)]
    shared += [f"--{name}={value}" for name in ("hardware", "kernels") if (value := getattr(options, name))]
    stages = [[p for p in stage if p.name in ("gpu", *options.only)] for stage in plan(options.tiny, shared)]

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the parts are in sessions of their own
    try:
        results = run_stages(stages, options.minutes, options.tiny, options.out)
    except KeyboardInterrupt:
        return 130
    finally:
        print(f"The report is {options.out}")
    return int(any(result.status == "FAILED" for result in results))


if __name__ == "__main__":
    sys.exit(main())
