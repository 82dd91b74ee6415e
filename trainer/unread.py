"""Old names, until their users import from trainer.config."""

# ruff: noqa: F401
from trainer.config import warn_of_unread, why_unread
