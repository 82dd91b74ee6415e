import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.entry.support import merge_files_once  # noqa: F401

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def start(tmp_path):
    """Start `python -m trainer` in an empty folder, with the recorder of stand_in/ as its train command."""
    processes = []

    def start(*arguments, python=(), **env):
        path = os.pathsep.join([str(Path(__file__).parent / "stand_in"), str(ROOT)])
        process = subprocess.Popen(
            [sys.executable, *python, "-m", "trainer", *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": path, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def tether(start):
    def tether(*arguments, **options):
        process = start(*arguments, **options)
        out, err = process.communicate(timeout=120)
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    return tether
