"""`python -m evaluation`: score, compare and report."""

import argparse
import logging
import sys
from importlib.util import find_spec


def main(arguments: list[str] | None = None) -> int:
    found = find_spec("rewards")
    if found and found.submodule_search_locations is None:
        return _fail(f"{found.origin} hides Tether's own rewards package; rename it, for instance to my_rewards.py")

    from evaluation.commands import compare, score
    from evaluation.commands import report as watch
    from rewards.errors import UserError

    parser = argparse.ArgumentParser(prog="python -m evaluation", description="Score samples, and report on runs.")
    commands = parser.add_subparsers(dest="command", required=True)
    score.add_arguments(commands.add_parser("score", help="grade a file of samples, and give its metrics"))
    compare.add_arguments(commands.add_parser("compare", help="compare runs in one report"))
    watch.add_arguments(commands.add_parser("report", help="redraw the page of a run, a sweep or a contest"))
    args = parser.parse_args(arguments)
    logging.basicConfig(format="warning: %(message)s")
    try:
        {"score": score.run, "compare": compare.run, "report": watch.run}[args.command](args)
    except (UserError, OSError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    return 0


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
