"""An RL trainer for reasoning models. `__all__` is the Python API, which docs/api.md describes.

Its names are imported on first use, so importing the package loads neither torch nor Hydra.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.api import Config, Result, UserError, evaluate, load_config, train

__all__ = ["Config", "Result", "UserError", "evaluate", "load_config", "train"]


def __getattr__(name: str) -> Any:
    if name == "methods":  # This lets `method=trainer.methods.GSPO()` work without an import of its own.
        return importlib.import_module("trainer.methods")
    if name not in __all__:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(importlib.import_module("trainer.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
