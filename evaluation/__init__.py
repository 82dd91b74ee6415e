"""Pass@k, Unique Correct Count and reports. Nothing here imports torch."""

from evaluation.pass_at_k import pass_at_k
from evaluation.ucc import ucc_at_k

__all__ = ["pass_at_k", "ucc_at_k"]
