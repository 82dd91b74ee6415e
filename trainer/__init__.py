"""The training loop and its parts. Importing the package loads no torch."""
