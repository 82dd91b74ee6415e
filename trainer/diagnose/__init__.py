"""The parts of `command=diagnose`. `command=preflight` shares the frozen batch and the observer."""
