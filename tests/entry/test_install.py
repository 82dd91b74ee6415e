"""Tether installed, and run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.entry.support import shrunk, torch_pin

ROOT = Path(__file__).resolve().parents[2]


def run(*command, cwd=None, **env):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=clean | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, so that building leaves nothing in the checkout."""
    for name in ("conf", "evaluation", "launch", "rewards", "trainer"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def build_wheel(source, *options):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *options, "-w", source.parent / "dist", source)
    return next((source.parent / "dist").glob("*.whl"))


def test_the_wheel_is_whole_and_its_commands_start(source, tmp_path):
    files = {file.relative_to(source).as_posix() for file in source.glob("*/**/*") if file.is_file()}
    wheel = build_wheel(source, "--no-build-isolation", "--no-index")
    assert files <= set(zipfile.ZipFile(wheel).namelist())

    home, elsewhere = tmp_path / "venv", tmp_path / "elsewhere"
    elsewhere.mkdir()
    venv.create(home, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", "--no-index", wheel)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # the dependencies, but not the checkout
    stand_in = str(Path(__file__).parent / "stand_in")
    run(home / "bin/tether", "experiment=quickstart", "-m", "output_dir=s", cwd=elsewhere, PYTHONPATH=stand_in)
    assert json.loads((elsewhere / "s/run/seen.json").read_text())["trainer"] == str(packages / "trainer/__init__.py")

    launch = [home / "bin/python", "-m", "launch", "--flavor=h200", "--max-cost=2", "--dry-run", "--", "adapter=qlora"]
    plan = run(*launch, cwd=elsewhere)
    assert torch_pin() in plan and "bitsandbytes" in plan and "pytest" not in plan
    staging = (
        "from pathlib import Path; from launch.shipping import *; stage(Shipment([], Path(), [], set()), [], Path())"
    )
    run(home / "bin/python", "-c", staging, cwd=elsewhere)
    assert all((elsewhere / "code" / file).resolve() == packages / file for file in files)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_quickstart_runs_after_a_real_install(origin, source, tmp_path):
    from tests.tiny import make_model

    if origin == "git":
        git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Tether"]):
            run(*git, *step)
    target = build_wheel(source) if origin == "wheel" else f"git+file://{source}"
    home, elsewhere, pin = tmp_path / "venv", tmp_path / "elsewhere", tmp_path / "constraints.txt"
    elsewhere.mkdir()
    pin.write_text(torch_pin())
    venv.create(home, symlinks=True, with_pip=True)
    try:
        run(home / "bin/pip", "install", "--no-compile", "-c", pin, target)
        shutil.rmtree(source)
        overrides = shrunk(make_model(tmp_path / "tiny"))
        run(home / "bin/tether", "experiment=quickstart", *overrides, "output_dir=run", cwd=elsewhere)
    finally:
        shutil.rmtree(home)  # over a GB
    results = json.loads((elsewhere / "run/results.json").read_text())
    assert (results["finished"], results["step"]) == (True, 2) and (elsewhere / "run/report.html").exists()
