"""Every command prints these errors as a single line, without a traceback."""


class UserError(ValueError):
    """The user can fix this error. Its message names the key, file or row, and the remedy."""


class VerifierFailed(UserError):
    """A verifier did not load, raised, or gave no verdict."""


class OutOfTime(Exception):
    """A program that a verifier started has used up the verifier's time. The verdict is a time-out."""
