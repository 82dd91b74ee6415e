"""The command line's flags and its help. They are Hydra's, with a bare --cfg and any number of --config-dir."""

import argparse
import textwrap
from pathlib import Path
from typing import NoReturn

from rewards.errors import UserError
from trainer.cli.files import CONF, GROUPS, Files, absolute
from trainer.config import keys_help

VIEWS = ("job", "hydra", "all")
INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Read the flags. In the result, `ask_hydra` holds the flag of a question that Hydra answers alone."""
    parser = Parser(add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("overrides", nargs="*")
    add("-h", "--help", action="store_true")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("-m", "--multirun", action="store_true")
    mode.add_argument("-r", "--run", action="store_true")
    add("-cd", "--config-dir", action="append", default=[], type=_folder)
    add("-cp", "--config-path", default=CONF, type=_config_path)
    add("-cn", "--config-name", default="config", type=lambda name: name.removesuffix(".yaml"))
    add("-c", "--cfg", action="store_true")  # If --cfg took a value here, `--cfg seed=1` would lose its override.
    add("-p", "--package")
    add("--resolve", action="store_true")
    add("-i", "--info", nargs="?", const="all", choices=INFO)
    for flags in (["-sc", "--shell-completion"], ["--hydra-help"], ["--version"]):
        add(*flags, action="append_const", const=flags[-1], dest="ask_hydra", default=[])
    words = [word for line in arguments for word in (line.split("=", 1) if line.startswith("--cfg=") else [line])]
    options = parser.parse_intermixed_args(words)
    options.files = Files(tuple(options.config_dir), options.config_path, options.config_name)

    if options.info:
        options.ask_hydra.append(f"--info={options.info}")
    if len(options.ask_hydra) + options.cfg > 1:
        raise UserError("give only one of --cfg, --info, --shell-completion, --hydra-help and --version")
    if not options.cfg and (options.resolve or options.package):
        raise UserError("--resolve and --package go with --cfg job")
    if options.cfg:
        views = [word for word in options.overrides if word in VIEWS]
        options.overrides = [word for word in options.overrides if word not in views]
        options.cfg, options.resolve = (views[-1], options.resolve) if views else ("job", True)
    return options


def help_text(files: Files) -> str:
    """Fill the groups' choices and the sections' keys into conf/help.txt."""
    rows = [f"  {group + '=':<18}{', '.join(files.choices(group))}" for group in GROUPS]
    groups = "\n".join(textwrap.fill(row, 100, subsequent_indent=" " * 20) for row in rows)
    return (CONF / "help.txt").read_text(encoding="utf-8").format(groups=groups, keys=keys_help())


def _folder(path: str) -> Path:
    if not absolute(path).is_dir():
        raise argparse.ArgumentTypeError(f"{absolute(path)} is not a folder")
    return absolute(path)


def _config_path(path: str) -> Path:
    """Look for the folder from the working folder, and then from the program's own, which is where Hydra looks."""
    beside_program = absolute(Path(__file__).parents[1] / path)
    return beside_program if beside_program.is_dir() and not absolute(path).is_dir() else _folder(path)
