"""This program runs on the rented machine, with only the standard library. It installs Tether, and then trains."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path


def deadline(started: float, timeout: float) -> float:
    """Return the time by which the run must end. What is left covers the machine's start and the last uploads."""
    return started + timeout - min(max(0.05 * timeout, 60), 300)


def main() -> int:
    started = time.time()
    parser = argparse.ArgumentParser()
    parser.add_argument("--inputs", type=Path, required=True)
    parser.add_argument("--folder", required=True, help="the working folder, within the shipped files")
    parser.add_argument("--output", required=True)
    parser.add_argument("--bucket", default="", help="the address of --output on the Hub")
    parser.add_argument("--timeout", type=float, required=True)
    parser.add_argument("--not-after", type=float, default=float("inf"))
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--secret", action="append", default=[], help="a variable to hide from the installer")
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    end = min(deadline(started, options.timeout), options.not_after)

    with tempfile.TemporaryDirectory() as disk:
        python = install(options.inputs, Path(disk, "venv"), options.secret)
        if python is None:
            print("error: the requirements could not be installed; see pip's message above", file=sys.stderr)
            return 1
        if time.time() >= end:
            print("error: installing used all the time that there was; raise --max-cost", file=sys.stderr)
            return 1
        # The mount is read-only and slow. A bucket keeps no empty folder, so `files` may be missing.
        files = Path(disk, "files")
        if (options.inputs / "files").exists():
            shutil.copytree(options.inputs / "files", files)
        (files / options.folder).mkdir(parents=True, exist_ok=True)
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={options.ranks}"]
        command = [python, *(torchrun if options.ranks > 1 else []), "-m", "trainer", *options.arguments]
        mount = Path(options.output).absolute()
        output = Path(disk, "outputs", mount.name)
        command += [f"output_dir='{output}'", f"train.deadline={end:.0f}"]
        places = [f"--disk={output}", f"--mount={mount}", f"--bucket={options.bucket}"]
        command = [python, "-P", "-m", "launch.mirror", *places, "--", *command]
        print(f"Installed in {time.time() - started:.0f} s; {end - time.time():.0f} s are left to run", flush=True)
        return run_until(command, files / options.folder, end)


def install(inputs: Path, home: Path, secrets: list[str]) -> str | None:
    """Make a venv with the requirements and the shipped code, and return its Python. The image's packages count."""
    venv.create(home, system_site_packages=True, symlinks=True)
    python = str(home / "bin" / "python")
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    environment = {name: value for name, value in os.environ.items() if name not in secrets}
    if subprocess.run([*pip, "-r", str(inputs / "requirements.txt")], env=environment).returncode:
        return None
    shutil.copytree(inputs / "code", sysconfig.get_path("purelib", "venv", {"base": str(home)}), dirs_exist_ok=True)
    return python


def run_until(command: list[str], folder: Path, end: float) -> int:
    # torchrun kills its ranks 30 s after passing a signal on, which is too soon for a large model to save.
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"}
    environment["TETHER_KEYS_CHECKED"] = "1"  # The launch has reported the unread keys, before it replaced any paths.
    process = subprocess.Popen(command, cwd=folder, env=environment)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # A cancelled job saves if it has the time.
    try:
        status = process.wait(end - time.time())
    except subprocess.TimeoutExpired:
        process.terminate()  # The run misjudged its time. This stop lets it save, unlike the job's time-out.
        status = process.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
