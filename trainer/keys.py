"""Old names, until their users import from trainer.config."""

# ruff: noqa: F401
from types import SimpleNamespace

from trainer.config import CHATML_TOOLS, IN_MEMORY, is_path, literal, override, quoted, suggest

INPUT_KEY = SimpleNamespace(fullmatch=is_path)
