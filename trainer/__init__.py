"""The training loop and its parts. Importing the package loads no torch."""

from trainer import _moved as _moved  # old import paths go on working
