"""The calls to Hugging Face. A launch has a name, which labels its jobs and names its folder in the bucket."""

import configparser
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, JobInfo, constants, get_token

from launch.fetched import claim_downloads
from launch.shipping import Shipment, stage
from rewards.errors import UserError

INPUTS, OUTPUTS = "/tether/inputs", "/tether/outputs"  # where the job finds the bucket's folders
ENDED = ("COMPLETED", "CANCELED", "ERROR", "DELETED")
QUEUE_SECONDS = 3600  # A job may wait this long for its machine before its time-out begins to count.
UNITS_AN_HOUR = {"second": 3600, "minute": 60, "hour": 1}


@dataclass
class Request:
    name: str
    flavor: str
    image: str
    timeout: int  # seconds
    command: list[str]
    env: dict[str, str]
    shipment: Shipment
    requirements: list[str]


@dataclass
class Account:
    api: HfApi
    namespace: str  # the user or organisation that is billed

    def folder(self, name: str) -> str:
        """Where the run or sweep of this name is kept."""
        return f"hf://buckets/{self.namespace}/{constants.HF_JOBS_ARTIFACTS_BUCKET_NAME}/tether/{name}/outputs/{name}"


def log_in(namespace: str | None) -> Account:
    if not (token := get_token()):
        raise UserError("not logged in to Hugging Face; run `hf auth login` or set HF_TOKEN")
    api = HfApi(token=token)
    return Account(api, namespace or api.whoami()["name"])


def check_token_lasts(token: str, timeout: int) -> None:
    """A browser login's token expires, and a job cannot refresh it. The client stores its expiry beside it."""
    stored = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, UnicodeError):  # The client takes a damaged file as empty too.
        stored.read(constants.HF_STORED_TOKENS_PATH, encoding="utf-8")
    for fields in stored.values():
        if fields.get("hf_token") == token and fields.get("expires_at", "").isdecimal():
            left = int(fields["expires_at"]) - time.time()
            if left < timeout + QUEUE_SECONDS:
                raise UserError(
                    f"your Hugging Face login expires in {max(left, 0) / 3600:.1f} hours, and the job needs it to save "
                    f"its results for up to {(timeout + QUEUE_SECONDS) / 3600:.1f}; run `hf auth login --force`, set "
                    "HF_TOKEN to a token that does not expire, or lower --max-cost"
                )


def live_prices(account: Account) -> dict[str, Fraction]:
    """Dollars an hour. A flavor priced in a unit that we don't know is left out, and so cannot be launched."""
    return {
        item.name: Fraction(str(item.unit_cost_usd)) * UNITS_AN_HOUR[item.unit_label]
        for item in account.api.list_jobs_hardware()
        if item.unit_label in UNITS_AN_HOUR
    }


def submit(account: Account, request: Request, secrets: dict[str, str]) -> JobInfo:
    api, namespace, name = account.api, account.namespace, request.name
    check_token_lasts(secrets["HF_TOKEN"], request.timeout)
    if any(job.status.stage not in ENDED for job in _jobs(account, name)):
        raise UserError(f"{name} is still running, and two jobs cannot share a folder; wait, cancel it or use --name")
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as empty:
        # Syncing never deletes, so changed inputs get a new folder, where no stale file can be imported.
        version = stage(request.shipment, request.requirements, Path(inputs))
        volumes = [
            api.sync_job_volume(inputs, INPUTS, remote_name=f"tether/{name}/inputs/{version}", namespace=namespace),
            api.sync_job_volume(
                empty, OUTPUTS, remote_name=f"tether/{name}/outputs", read_only=False, namespace=namespace
            ),
        ]
    cut = request.command.index("--") if "--" in request.command else 0  # the trainer's arguments follow
    bucket = [f"--bucket={account.folder(name)}"] if cut else []
    return api.run_job(
        image=request.image,
        command=[*request.command[:cut], *bucket, *request.command[cut:]],
        env=request.env,
        secrets=secrets,
        flavor=request.flavor,
        timeout=request.timeout,
        labels={"name": name},
        volumes=volumes,
        namespace=namespace,
    )


def latest_job(account: Account, name: str) -> JobInfo:
    jobs = _jobs(account, name)
    if not jobs:
        raise UserError(f"{account.namespace} has no job named {name}; give the name that the launch printed")
    return max(jobs, key=lambda job: job.created_at.timestamp() if job.created_at else 0)


def follow(account: Account, job: JobInfo) -> JobInfo:
    """Print the job's log until it ends. Returns the job as it ended, whether well or not."""
    for line in account.api.fetch_job_logs(job_id=job.id, namespace=account.namespace, follow=True):
        print(line, flush=True)
    return account.api.wait_for_job(job.id, namespace=account.namespace)


def cancel(account: Account, job: JobInfo) -> None:
    account.api.cancel_job(job_id=job.id, namespace=account.namespace)


def fetch(account: Account, name: str, out: Path, *, checkpoints: bool) -> None:
    exclude = [] if checkpoints else ["checkpoints/*", "*/checkpoints/*"]
    sync = partial(account.api.sync_bucket, account.folder(name), str(out), exclude=exclude, quiet=True)
    plan = sync(plan=os.devnull)
    if not plan.operations:
        raise UserError(f"there is nothing in {account.folder(name)}; see `python -m launch status {name}`")
    claim_downloads(out, [one.path for one in plan.operations if one.action == "download"])
    sync()


def _jobs(account: Account, name: str) -> list[JobInfo]:
    return list(account.api.list_jobs(labels={"name": name}, namespace=account.namespace))
