"""One module a command, each with a `run(config)` that reads top to bottom."""
