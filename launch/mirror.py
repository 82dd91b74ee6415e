"""Keep a job's run on its own disk, and a copy of it in the mounted bucket.

The mount (huggingface/hf-mount) either refuses to append, or only queues its uploads and drops the queue at the
job's end. So whole files are written to it, and the Hub is asked whether they arrived.
"""

import argparse
import json
import math
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from launch.job import run_until

Content = tuple[int, str]  # A file's content is known by its size and its Xet hash.
SCRATCH = (".lock", ".draft", ".export", ".*.partial", "damaged-step-*")
# A mark is a file that says that its folder is whole. Each kind of mark goes up only when all earlier files are there.
MARKS = (
    ("*/model/config.json", "*/model/adapter_config.json", "*/adapter/adapter_config.json"),
    ("*/eval/*/results.json",),
    ("*/checkpoints/step-*/state.json",),
    ("*/results.json",),
)
LOGS_EVERY = 60.0  # Copies are this many seconds apart, unless a checkpoint or an evaluation calls for one.
PATIENCE, BYTES_A_SECOND = 60.0, 20e6  # An upload may take this many seconds, plus its size at this speed.
LAST_TRIES = 3


class Mirror:
    def __init__(self, disk: Path, mount: Path, listing: Callable[[], dict[str, Content]] | None) -> None:
        """`listing` gives what the bucket really holds. Without it, `mount` is taken for an ordinary folder."""
        self.disk, self.mount, self.listing = disk, mount, listing
        self.sent: dict[str, object] = {}  # Each file in the mount maps to the stamp that it had on the disk.
        self.unconfirmed: dict[str, Content] = {}

    def restore(self) -> None:
        """Bring back what earlier jobs left, except for folders whose upload a kill cut short."""
        names = set(_stamps(self.mount))
        whole = {PurePosixPath(name).parent for name in names if _turn(name)}
        self.disk.mkdir(parents=True, exist_ok=True)
        for name in names:
            folder, path = PurePosixPath(name).parent, self.disk / name
            checkpoint = folder.match("checkpoints/step-*")
            if (checkpoint or folder.name in ("model", "adapter")) and folder not in whole:
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".safetensors" and (not checkpoint or _finished(self.mount / folder.parent.parent)):
                path.symlink_to(self.mount / name)  # Exports and finished runs are large, and may never be read.
            else:
                shutil.copyfile(self.mount / name, path)
        self.sent = dict.fromkeys(names) | _stamps(self.disk)

    def follow(self, ended: threading.Event) -> None:
        """Copy after each checkpoint and evaluation, and at intervals, until the run has ended."""
        copied_at, failed = time.monotonic(), False
        while not ended.wait(1):
            with suppress(FileNotFoundError):  # The run removed a file while its folder was being listed.
                marked = any(_turn(name) for name in self._changed(_stamps(self.disk)))
                if (marked and not failed) or time.monotonic() - copied_at > LOGS_EVERY:
                    failed, copied_at = not self.attempt(), time.monotonic()

    def attempt(self) -> bool:
        try:
            self.copy_up()
        except Exception as error:  # The Hub's client has errors of its own, and none of them may end the copying.
            print(f"warning: the copy in the bucket is behind: {error}", file=sys.stderr, flush=True)
            return False
        return True

    def copy_up(self) -> None:
        """Copy the changes, in such an order that a kill at any point leaves a bucket from which the run resumes."""
        with tempfile.TemporaryDirectory(dir=self.disk.parent) as still:
            stamps = self._snapshot(Path(still))
            changed, gone = self._changed(stamps), self.sent.keys() - stamps.keys()
            # Results must not vouch for files that are about to be replaced.
            outdated = [name for name in (*gone, *changed) if name in self.sent and name.endswith("results.json")]
            self._remove(name for name in outdated if name in gone or _turn(name) == len(MARKS))
            unanswered = None
            for turn in range(len(MARKS) + 1):
                for name in (name for name in changed if _turn(name) == turn):
                    self._write(name, Path(still, name))
                    self.sent[name] = stamps[name]
                try:
                    if not unanswered:
                        self._confirm()
                except ConnectionError as error:  # The files may well arrive, and are useless without their marks.
                    unanswered = error
        if unanswered:
            raise unanswered
        self._remove(sorted(gone & self.sent.keys(), key=_turn, reverse=True))

    def _changed(self, stamps: dict[str, object]) -> list[str]:
        return [name for name, stamp in stamps.items() if self.sent.get(name) != stamp]

    def _snapshot(self, still: Path) -> dict[str, object]:
        """Hold the changed files still, since the run goes on appending and pruning."""
        while True:
            with suppress(FileNotFoundError):
                stamps = _stamps(self.disk)
                for name in self._changed(stamps):
                    (still / name).parent.mkdir(parents=True, exist_ok=True)
                    (still / name).unlink(missing_ok=True)
                    hold = os.link if name.endswith(".safetensors") else shutil.copyfile  # Weights never change.
                    hold(self.disk / name, still / name)
                if _stamps(self.disk).keys() == stamps.keys():
                    return stamps

    def _write(self, name: str, source: Path) -> None:
        import hf_xet

        target = self.mount / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as old, target.open("wb") as new:
            shutil.copyfileobj(old, new, 2**24)
            new.flush()
            os.fsync(new.fileno())
        if self.listing:
            self.unconfirmed[name] = source.stat().st_size, hf_xet.hash_files([str(source)])[0].hash

    def _confirm(self) -> None:
        give_up = time.monotonic() + PATIENCE + sum(size for size, _ in self.unconfirmed.values()) / BYTES_A_SECOND
        pause = 0.1
        while self.listing and self.unconfirmed:
            there = self.listing()
            self.unconfirmed = {name: ours for name, ours in self.unconfirmed.items() if there.get(name) != ours}
            if self.unconfirmed and time.monotonic() > give_up:
                lost, self.unconfirmed = sorted(self.unconfirmed), {}
                self.sent |= dict.fromkeys(lost)  # The next copy writes these files again.
                raise TimeoutError(f"{len(lost)} files did not arrive, such as {lost[0]}")
            if self.unconfirmed:
                time.sleep(pause := min(2 * pause, 5.0))

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.mount / name).unlink(missing_ok=True)
            del self.sent[name]
            self.unconfirmed.pop(name, None)
            with suppress(OSError):  # The first folder that is not empty ends the loop.
                for folder in PurePosixPath(name).parents[:-1]:
                    (self.mount / folder).rmdir()


def _finished(run: Path) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return json.loads((run / "results.json").read_bytes()).get("finished", False)
    return False


def _turn(name: str) -> int:
    """Return a file's turn in the upload: 0 for an ordinary file, and else the number of its kind of mark."""
    return next((n for n, marks in enumerate(MARKS, 1) if any(fnmatch(f"/{name}", mark) for mark in marks)), 0)


def _stamps(root: Path) -> dict[str, object]:
    """Map each file to a stamp that changes whenever the file does."""

    def fail(error: OSError) -> None:
        raise error  # A folder that cannot be listed must not be taken for an empty one.

    def wanted(names: list[str]) -> list[str]:
        return sorted(name for name in names if not any(fnmatch(name, pattern) for pattern in SCRATCH))

    stamps: dict[str, object] = {}
    for folder, folders, files in os.walk(root, onerror=fail) if root.exists() else ():
        folders[:] = wanted(folders)
        for path in (Path(folder, name) for name in wanted(files)):
            if path.suffix == ".safetensors" or not path.is_symlink():  # wandb's links lead out of the run.
                status = path.lstat()
                stamps[path.relative_to(root).as_posix()] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamps


def bucket_listing(url: str) -> dict[str, Content]:
    """Ask the Hub what it holds under hf://buckets/OWNER/BUCKET/FOLDER. The mount would answer from its own queue."""
    from huggingface_hub import BucketFile, HfApi
    from huggingface_hub.errors import HTTPError

    owner, bucket, folder = url.removeprefix("hf://buckets/").split("/", 2)
    try:
        items = list(HfApi().list_bucket_tree(f"{owner}/{bucket}", folder, recursive=True))
    except (HTTPError, OSError) as error:
        raise ConnectionError(f"the Hub did not list {url} ({' '.join(str(error).split())[:200]})") from None
    files = [item for item in items if isinstance(item, BucketFile)]
    return {
        item.path.removeprefix(f"{folder}/"): (item.size, item.xet_hash if item.size else "0" * 64) for item in files
    }


def run_mirrored(command: list[str], mirror: Mirror) -> int:
    """Run the command and return its status, or 1 if its files did not all reach the bucket."""
    try:
        mirror.restore()
    except OSError as error:
        print(f"error: cannot bring the run back from the bucket ({error}); launch it again", file=sys.stderr)
        return 1
    follower = threading.Thread(target=mirror.follow, args=(ended := threading.Event(),), daemon=True)
    follower.start()
    status = run_until(command, Path.cwd(), math.inf)
    ended.set()
    follower.join()
    for pause in range(LAST_TRIES):
        time.sleep(pause * PATIENCE / 20)
        if mirror.attempt():
            print("The run's files are in the bucket", flush=True)
            return status
    print("error: the run's last files are not confirmed in the bucket; launch again to resume", file=sys.stderr)
    return status or 1


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--disk", type=Path, required=True)
    parser.add_argument("--mount", type=Path, required=True)
    parser.add_argument("--bucket", help="the mount's address on the Hub")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    os.environ["TETHER_UPLOADS"] = "1"  # The trainer then leaves time for the last upload.
    listing = (lambda: bucket_listing(options.bucket)) if options.bucket else None
    return run_mirrored(options.command, Mirror(options.disk, options.mount, listing))


if __name__ == "__main__":
    sys.exit(main())
