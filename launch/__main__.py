"""`tether launch`, or `python -m launch`, runs the trainer on Hugging Face Jobs under a cost cap."""

import sys

from trainer.__main__ import exit_with  # This comes first, since it keeps a user's rewards.py from shadowing Tether's.

# isort: split
from launch.cli import run

if __name__ == "__main__":
    exit_with(run, sys.argv[1:])
