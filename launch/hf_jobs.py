"""The calls to Hugging Face. A launch has a name, which labels its jobs and names its folder in the bucket."""

import configparser
import json
import os
import tempfile
import time
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, JobInfo, constants, get_token

from evaluation.files.writing import FORMAT_VERSION, check_replaceable, is_ours, record_with, write_json
from launch.request import INPUTS, OUTPUTS, Request
from launch.shipping import stage
from rewards.errors import UserError
from trainer.runs.folder import read_record

ENDED = ("COMPLETED", "CANCELED", "ERROR", "DELETED")
QUEUE_SECONDS = 3600  # A job may wait this long for its machine before its time-out begins to count.
UNITS_AN_HOUR = {"second": 3600, "minute": 60, "hour": 1}


class Account:
    def __init__(self, namespace: str | None) -> None:
        """Log in. `namespace` is the organisation to bill, in place of the user."""
        if not (token := get_token()):
            raise UserError("not logged in to Hugging Face; run `hf auth login` or set HF_TOKEN")
        self.token, self.api = token, HfApi(token=token)
        self.namespace = namespace or self.api.whoami()["name"]

    def folder(self, name: str) -> str:
        """The address at which the run or the sweep of this name is kept."""
        return f"hf://buckets/{self.namespace}/{constants.HF_JOBS_ARTIFACTS_BUCKET_NAME}/tether/{name}/outputs/{name}"

    def prices(self) -> dict[str, Fraction]:
        """Return dollars an hour by flavor. A flavor priced in an unknown unit is left out, and cannot be launched."""
        listed = [item for item in self.api.list_jobs_hardware() if item.unit_label in UNITS_AN_HOUR]
        return {item.name: Fraction(str(item.unit_cost_usd)) * UNITS_AN_HOUR[item.unit_label] for item in listed}

    def jobs(self, name: str) -> list[JobInfo]:
        """Return the jobs of the launch with this name, with the latest first."""
        jobs = self.api.list_jobs(labels={"name": name}, namespace=self.namespace)
        return sorted(jobs, key=lambda job: job.created_at.timestamp() if job.created_at else 0, reverse=True)

    def submit(self, request: Request, secrets: dict[str, str]) -> JobInfo:
        name, sync = request.name, partial(self.api.sync_job_volume, namespace=self.namespace)
        _check_token_lasts(self.token, request.timeout)
        if any(job.status.stage not in ENDED for job in self.jobs(name)):
            raise UserError(f"{name} is still running, and jobs cannot share a folder; wait, cancel it or use --name")
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as empty:
            # Syncing never deletes, so changed inputs get a new folder, where no stale file can be imported.
            version = stage(request.shipment, request.requirements, Path(folder))
            inputs = sync(folder, INPUTS, remote_name=f"tether/{name}/inputs/{version}")
            outputs = sync(empty, OUTPUTS, remote_name=f"tether/{name}/outputs", read_only=False)
        return self.api.run_job(
            image=request.image,
            command=[*request.command, f"--bucket={self.folder(name)}", "--", *request.arguments],
            env=request.env,
            secrets={"HF_TOKEN": self.token, **secrets},
            flavor=request.flavor,
            timeout=request.timeout,
            labels={"name": name},
            volumes=[inputs, outputs],
            namespace=self.namespace,
        )

    def follow(self, job: JobInfo) -> JobInfo:
        """Print the job's log until it ends, and return the job as it ended, whether well or not."""
        for line in self.api.fetch_job_logs(job_id=job.id, namespace=self.namespace, follow=True):
            print(line, flush=True)
        return self.api.wait_for_job(job.id, namespace=self.namespace)

    def fetch(self, name: str, out: Path, *, checkpoints: bool) -> None:
        exclude = [] if checkpoints else ["checkpoints/*", "*/checkpoints/*"]
        sync = partial(self.api.sync_bucket, self.folder(name), str(out), exclude=exclude, quiet=True)
        if not (operations := sync(plan=os.devnull).operations):
            raise UserError(f"there is nothing in {self.folder(name)}; see `tether launch status {name}`")
        _claim_downloads(out, [one.path for one in operations if one.action == "download"])
        sync()


def _check_token_lasts(token: str, timeout: int) -> None:
    """A browser login's token expires, and a job cannot refresh it. The client stores the expiry beside the token."""
    stored, needed = configparser.ConfigParser(interpolation=None), timeout + QUEUE_SECONDS
    with suppress(configparser.Error, UnicodeError):  # The client takes a damaged file as empty too.
        stored.read(constants.HF_STORED_TOKENS_PATH, encoding="utf-8")
    for fields in stored.values():
        expiry = fields.get("expires_at", "") if fields.get("hf_token") == token else ""
        if expiry.isdecimal() and (left := int(expiry) - time.time()) < needed:
            raise UserError(
                f"your Hugging Face login expires in {max(left, 0) / 3600:.1f} hours, and the job needs it to save "
                f"its results for up to {needed / 3600:.1f}; run `hf auth login --force`, set HF_TOKEN to a token "
                "that does not expire, or lower --max-cost"
            )


def _claim_downloads(out: Path, names: list[str]) -> None:
    """Refuse to replace a user's files. A list in the folder says which files came from an earlier fetch."""
    listing, remedy = out / ".tether-fetched.json", "name another folder with --out"
    check_replaceable({listing: record_with("files")}, remedy)
    known = set(json.loads(listing.read_bytes())["files"] if listing.exists() else ())
    check_replaceable({out / name: lambda path: _in_run(path, out) for name in names if name not in known}, remedy)
    out.mkdir(parents=True, exist_ok=True)
    write_json(listing, {"format_version": FORMAT_VERSION, "files": sorted({*known, *names})})


def _in_run(path: Path, out: Path) -> bool:
    """The first release kept no list, so its downloads are recognised by the run or the preflight around them."""
    folders = [folder for folder in path.parents if folder.is_relative_to(out)]
    if path.suffix == ".log":  # The log of a sweep's job lies beside the job's folder.
        folders.append(path.with_suffix(""))
    if "preflight" in (path.stem, path.parent.name):
        return any(is_ours(folder / "preflight.json", record_with("passed", "checks")) for folder in folders)
    return any("run" in (read_record(folder) or {}) for folder in folders)
