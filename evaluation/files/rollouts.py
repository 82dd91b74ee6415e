"""Where a run keeps its training rollouts: one Parquet file for each step, in `rollouts/`."""

from pathlib import Path

FOLDER = "rollouts"
MARK = ".tether"  # This file tells Tether's folder from a user's. Readers of Parquet skip names that begin with a dot.


def step_file(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:06d}.parquet"  # The zeros make a reader that sorts by name sort by step.


def step_files(run: Path) -> dict[int, Path]:
    """Return the run's files by step, oldest first. A user's own folder of that name has none."""
    paths = (run / FOLDER).glob("step-*.parquet") if (run / FOLDER / MARK).exists() else ()
    found = {int(path.stem[5:]): path for path in paths if path.stem[5:].isdecimal()}
    return {step: step_file(run, step) for step in sorted(found) if step_file(run, step).exists()}


def is_foreign(run: Path) -> bool:
    """Say whether something that Tether did not write has the folder's name."""
    folder = run / FOLDER
    return folder.exists() and not (folder / MARK).exists() and (not folder.is_dir() or any(folder.iterdir()))
