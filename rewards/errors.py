"""The one error type that every command prints as a single line, without a traceback."""


class UserError(ValueError):
    """Something the user can fix. The message names the key, file or row, and the remedy."""
