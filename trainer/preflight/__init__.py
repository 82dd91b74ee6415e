"""The checks of `command=preflight`."""
