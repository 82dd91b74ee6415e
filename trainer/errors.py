"""The ways in which a step ends early. Any part may raise them."""

from rewards.errors import UserError


class Diverged(UserError):
    """Updates or logits have stopped being finite. Running again would end the same way."""


class Interrupted(Exception):
    """Sampling or evaluation was cut short. The weights are those of the last whole step."""


class StepFailed(UserError):
    """A step failed on every rank, so the ranks can still save the step before it together."""
