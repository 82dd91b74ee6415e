"""The command line: Hydra, overrides and sweeps. Nothing else in Tether imports Hydra."""

import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]  # The folder of Tether's packages: a checkout, or site-packages.

# `python -m trainer` and submitit's workers search the working folder first, and a user's rewards.py or evaluation.py
# may be there. Importing Tether's packages of those names now keeps the user's files from taking their place.
sys.path.insert(0, str(ROOT))
importlib.import_module("evaluation")
importlib.import_module("rewards")
sys.path.remove(str(ROOT))
