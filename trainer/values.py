"""Old names, until their users import from trainer.config."""

# ruff: noqa: F401
from trainer.config import CHOICES, DIMUON_NEEDS_LORA, PAGED_CANNOT_SHARD, check_value
