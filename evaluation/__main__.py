"""`tether score`, `tether compare` and `tether report`, which `python -m evaluation` runs too."""

import argparse
import importlib
import logging
import sys
from pathlib import Path

COMMANDS = {
    "score": "grade a file of samples, and give its metrics",
    "compare": "compare runs in one report",
    "report": "redraw the page of a run, a sweep or a contest",
}


def main(arguments: list[str] | None = None) -> int:
    # `python -m` searches the working folder first, and a user's rewards.py there must not shadow Tether's package.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from rewards.errors import UserError

    del sys.path[0]
    parser = argparse.ArgumentParser(prog="tether", description="Score samples, and report on runs.")
    parsers = parser.add_subparsers(dest="command", required=True)
    modules = {name: importlib.import_module(f"evaluation.commands.{name}") for name in COMMANDS}
    for name, module in modules.items():
        module.add_arguments(parsers.add_parser(name, help=COMMANDS[name]))
    options = parser.parse_args(arguments)
    logging.basicConfig(format="warning: %(message)s")
    try:
        modules[options.command].run(options)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
