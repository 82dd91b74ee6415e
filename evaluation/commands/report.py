"""The `report` command: redraw a folder's report.html from what it holds now, once or as it changes."""

import argparse
import logging
import math
import os
import time
from contextlib import suppress
from pathlib import Path

from evaluation.files.runs import CONTEST_FILE, find_runs, is_run
from evaluation.pages.comparison import write_sweep
from evaluation.pages.contest import write_contest
from evaluation.report import write_run
from rewards.errors import UserError

log = logging.getLogger(__name__)

EVERY = 10.0  # By default, --watch looks again after this many seconds.
SOURCES = {"config.yaml", "metrics.jsonl", "results.json", CONTEST_FILE}  # A page changes only if one of these does.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="a run, a sweep or a contest, finished or not")
    parser.add_argument("--watch", action="store_true", help="redraw it as it changes, until it finishes or Ctrl-C")
    parser.add_argument("--every", type=float, metavar="SECONDS", help=f"how often --watch looks ({EVERY:g})")
    parser.add_argument(
        "--problem", metavar="ID", help="the training problem to show over time, by its id in rollouts/"
    )


def run(args: argparse.Namespace) -> None:
    folder = Path(args.folder).expanduser()
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; name the output_dir of a run, a sweep or a contest")
    if args.every is not None and not (args.watch and 0 < args.every < math.inf):
        raise UserError("--every takes seconds above 0, and goes with --watch")
    if args.problem is not None and (not is_run(folder) or (folder / CONTEST_FILE).exists()):
        raise UserError(f"--problem follows a problem through one run, and {folder} is not one; name a run's folder")
    if args.watch:
        watch(folder, args.every or EVERY, args.problem)
        return
    ended = (folder / "results.json").exists()
    page, _ = draw(folder, problem=args.problem)
    if not ended and (folder / "results.json").exists():  # The run ended meanwhile, and its final page may be lost.
        draw(folder, problem=args.problem)
    print(f"Report: {page}")


def draw(folder: Path, refresh: float | None = None, problem: str | None = None) -> tuple[Path, bool]:
    """Draw the page. Return it, and whether it is final. Until then, a browser reloads it every `refresh` seconds."""
    if (folder / CONTEST_FILE).exists():
        return write_contest(folder, refresh)
    runs = find_runs(folder)
    if not runs:
        raise UserError(f"{folder} holds no run; check the path, or add --watch to wait for one that is starting")
    if not is_run(folder):
        return write_sweep(folder, runs, refresh), False  # A sweep is never final, since another job may follow.
    if runs[0].method == "diagnose":
        raise UserError(f"{folder} is from command=diagnose, which draws its own page; run that command again")
    return write_run(runs[0].so_far(), None if runs[0].finished else refresh, problem), runs[0].finished


def watch(folder: Path, every: float, problem: str | None = None) -> None:
    """Redraw the page whenever the folder changes. This takes no lock, so it never holds up the run."""
    print(f"Watching {folder}; Ctrl-C ends it", flush=True)
    seen, page = None, None
    try:
        while True:
            if (state := _state(folder)) and state != seen:
                try:
                    drawn, final = draw(folder, every, problem)
                except (UserError, OSError) as error:
                    if _state(folder) == state:
                        raise
                    log.info("%s changed while it was read: %s", folder, error)  # A resume removes later files.
                    continue
                if page is None:
                    print(f"Report: {drawn}", flush=True)
                if final:
                    return
                seen, page = state, drawn
            time.sleep(every)
    except KeyboardInterrupt:
        if page:
            draw(folder, problem=problem)  # This last page tells browsers to stop reloading.
        raise


def _state(folder: Path) -> dict[Path, tuple[int, int]]:
    """Note the time and size of each file that a page is drawn from."""
    state = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in SOURCES.intersection(names)):
            with suppress(FileNotFoundError):
                state[path] = (found := path.stat()).st_mtime_ns, found.st_size
    return state
