"""The `tether` command. It checks every job's config and claims a folder, and then Hydra runs the job or the sweep."""

import logging
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import trainer.cli  # noqa: F401  # This import keeps a user's rewards.py or evaluation.py from shadowing Tether's.

# isort: split
from rewards.errors import UserError
from rewards.user_code.loading import add_search_folder
from trainer.system.logs import PlainFormatter


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["launch"]:
        add_search_folder(Path.cwd())  # This also keeps a user's launch.py from taking the package's place.
        del sys.argv[1]
        runpy.run_module("launch", run_name="__main__")
    elif arguments[:1] in (["score"], ["compare"], ["report"]):
        runpy.run_module("evaluation", run_name="__main__")
    else:
        exit_with(run, arguments)


def exit_with(program: Callable[[list[str]], int], arguments: list[str]) -> NoReturn:
    """Run a program with plain logging, and exit with its status, or with a UserError as one line."""
    set_up_logging(os.environ.get("RANK", "0") == "0")
    try:
        sys.exit(program(arguments))
    except UserError as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)


def run(arguments: list[str]) -> int:
    # These imports wait until now, since the subcommands of `evaluation` need no Hydra.
    from trainer.api import output_folder
    from trainer.cli import app
    from trainer.cli.arguments import help_text, parse_arguments
    from trainer.cli.compose import compose_plan

    options = parse_arguments(arguments)
    if options.help:
        print(help_text(options.files), end="")
        return 0
    if options.ask_hydra:
        return app.ask_hydra(options)
    is_main = os.environ.get("RANK", "0") == "0"
    plan = compose_plan(arguments, warn=is_main)
    if options.cfg:
        return app.show_configs(plan, options)
    for folder in (*plan.files.own_folders, Path.cwd()):
        add_search_folder(folder)
    app.check_can_run(plan)
    with output_folder(plan.folder, "multirun" if plan.is_sweep else "outputs", make=is_main) as folder:
        if plan.is_contest:
            return app.run_contest(plan, folder, main)
        return app.run_many(plan, folder) if plan.is_sweep else app.run_one(plan, folder, is_main)


def set_up_logging(is_main: bool) -> None:
    """Print Tether's messages as plain lines. From libraries and from other ranks, print only warnings and errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(PlainFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for name in ("rewards", "evaluation", "trainer", "hydra_plugins"):
        logging.getLogger(name).setLevel(logging.INFO if is_main else logging.WARNING)
    for name in ("datasets", "huggingface_hub"):  # These libraries print through handlers of their own.
        logging.getLogger(name).propagate = False


if __name__ == "__main__":
    main()
