"""The launch command, and the commands that look after a launch."""

import argparse
import os
import shlex
from fractions import Fraction
from pathlib import Path

from huggingface_hub import JobInfo

from launch.budget import Budget, plan_budget, stored_prices
from launch.hf_jobs import ENDED, Account
from launch.request import Request, build_request, check_plan, user_secrets
from rewards.errors import UserError
from trainer.cli.arguments import Parser, parse_arguments
from trainer.cli.compose import compose_plan
from trainer.cli.contest import with_arms
from trainer.contest.design import describe_cost, plan_contest
from trainer.runs.publish import hub_errors

ACTIONS = {
    "logs": "follow the log until the job ends",
    "status": "say how the job stands",
    "cancel": "stop the job and its bill",
    "fetch": "download the results",
}


def run(arguments: list[str]) -> int:
    with hub_errors("Hugging Face Jobs"):
        return look_after(arguments) if arguments and arguments[0] in ACTIONS else launch(arguments)


def launch(arguments: list[str]) -> int:
    options, trainer_arguments = parse_launch(arguments)
    plan = with_arms(compose_plan(trainer_arguments))
    check_plan(plan, options.flavor)
    secrets = user_secrets(options.secret)
    account = None if options.dry_run else Account(options.namespace)
    budget = plan_budget(options.flavor, account.prices() if account else stored_prices(), options.max_cost)
    names = list(dict.fromkeys(["HF_TOKEN", *secrets]))
    request = build_request(options, trainer_arguments, plan, budget.minutes * 60, names)
    describe(request, budget, 1 if plan.is_contest else len(plan.jobs), names, stored=account is None)
    if plan.is_contest:
        config = plan.jobs[0].config
        print("\n".join(describe_cost(plan_contest(config), config)), flush=True)
    if account is None:
        print("Dry run: nothing was sent.")
        return 0

    job = account.submit(request, secrets)
    target = shlex.join([request.name, *(["--namespace", options.namespace] if options.namespace else [])])
    print(f"Started {job.url}\nOutputs go to {account.folder(request.name)}")
    print("".join(f"  tether launch {action} {target}\n" for action in ACTIONS), end="", flush=True)
    return 0 if options.detach else follow(account, job, target)


def parse_launch(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(
        prog="tether launch",
        usage="%(prog)s --flavor FLAVOR --max-cost DOLLARS [options] -- [the trainer's arguments]",
        description="Run Tether on Hugging Face Jobs under a cost cap. The same launch again resumes.",
        epilog="afterwards:\n" + "\n".join(f"  tether launch {a + ' NAME':<13}{t}" for a, t in ACTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--flavor", required=True, help="the machine, such as h200, a100-large, l4x1 or t4-small")
    add("--max-cost", required=True, type=dollars, metavar="DOLLARS", help="the cap on this launch; a sweep shares it")
    add("--dry-run", action="store_true", help="check, and show the plan; needs no login or network")
    add("--detach", action="store_true", help="return once the job is submitted")
    add("--name", help="names the jobs and their folder (default: from the trainer's arguments)")
    add("--namespace", help="the organisation to bill (default: you)")
    add("--image", help="a Docker image with Python 3.11 or later and pip (default: python, at your version)")
    add("--include", action="append", default=[], type=Path, metavar="PATH", help="another file or folder to ship")
    add("--with", action="append", default=[], dest="install", metavar="PACKAGE", help="another package to install")
    add("--secret", action="append", default=[], metavar="NAME", help="an environment variable to pass as a secret")
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options, unknown = parser.parse_known_args(arguments[:cut])
    if unknown:
        raise UserError(f"unknown argument {unknown[0]}; the trainer's arguments go after --")
    asked = parse_arguments(arguments[cut + 1 :])
    if asked.help or asked.cfg or asked.ask_hydra:
        raise UserError("--help and --cfg need no job, nor does --info; give them to `tether` itself")
    return options, arguments[cut + 1 :]


def dollars(text: str) -> Fraction:
    return Fraction(text.removeprefix("$"))


def describe(request: Request, budget: Budget, runs: int, secrets: list[str], *, stored: bool) -> None:
    source = "a stored price, which may be out of date" if stored else "the Hub's price now"
    files = [os.path.relpath(file) for file in request.shipment.files]
    megabytes = sum(file.stat().st_size for file in request.shipment.files) / 1e6
    listed = ", ".join(files[:10]) + (f" and {len(files) - 10} more" if len(files) > 10 else "")
    rows = {
        "Name": request.name,
        "Machine": f"{request.flavor} at ${float(budget.hourly):.2f} an hour ({source})",
        "Time-out": f"{budget.minutes} minutes" + (f", shared by {runs} runs" if runs > 1 else ""),
        "Cost": f"at most ${float(budget.most):.2f}",
        "Ships": "Tether" + (f"; {listed} ({megabytes:.1f} MB)" if files else ""),
        "Installs": f"on {request.image}: {' '.join(request.requirements)}",
        "Secrets": ", ".join(secrets),
        "Command": shlex.join([*request.command, "--", *request.arguments]),
    }
    print("\n".join(f"{label:<10}{text}" for label, text in rows.items()), flush=True)


def look_after(arguments: list[str]) -> int:
    action = arguments[0]
    parser = Parser(prog=f"tether launch {action}", description=ACTIONS[action])
    parser.add_argument("name", help="the name that the launch printed")
    parser.add_argument("--namespace", help="the organisation that was billed (default: you)")
    if action == "fetch":
        parser.add_argument("--out", type=Path, help="the folder to fill (default: outputs/NAME)")
        parser.add_argument("--checkpoints", action="store_true", help="download the checkpoints too")
    options = parser.parse_args(arguments[1:])
    account = Account(options.namespace)
    if action == "fetch":
        out = (options.out or Path("outputs", options.name)).expanduser()
        account.fetch(options.name, out, checkpoints=options.checkpoints)
        print(f"Fetched into {out}")
        return 0
    if not (job := next(iter(account.jobs(options.name)), None)):
        raise UserError(f"{account.namespace} has no job named {options.name}; give the name that the launch printed")
    if action == "logs":
        return follow(account, job, shlex.join(arguments[1:]))
    if action == "status":
        return report(job)
    if job.status.stage in ENDED:
        print(f"{options.name} has already ended")
    else:
        account.api.cancel_job(job_id=job.id, namespace=account.namespace)
        print(f"Cancelled {job.url}")
    return 0


def follow(account: Account, job: JobInfo, target: str) -> int:
    try:
        return report(account.follow(job))
    except BaseException:  # The user pressed Ctrl-C, or the connection was lost.
        print(f"The job goes on, and is billed. To stop it: tether launch cancel {target}")
        raise


def report(job: JobInfo) -> int:
    """Print how the job stands. The exit status is 1 when the job has ended in any way but success."""
    stage, message = job.status.stage, job.status.message
    print(f"{stage}{f': {message}' if message else ''} ({job.url})")
    return int(stage in ENDED and stage != "COMPLETED")
