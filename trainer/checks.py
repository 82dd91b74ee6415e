"""Old names, until their users import from trainer.config."""

# ruff: noqa: F401
from trainer.config import check_config, check_files, input_paths, is_hub_id
