"""Describe, load and export a model, and run it as the policy."""

from trainer.model.describe import ModelInfo, describe_model
from trainer.model.export import export_model
from trainer.model.load import load_model

__all__ = ["ModelInfo", "describe_model", "export_model", "load_model"]
