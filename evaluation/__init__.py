"""Pass@k, Maj@k, Unique Correct Count and reports. Only UCC by embeddings needs torch."""

from evaluation.metrics.majority import maj_at_k
from evaluation.metrics.pass_at_k import pass_at_k
from evaluation.metrics.ucc import ucc_at_k

__all__ = ["maj_at_k", "pass_at_k", "ucc_at_k"]
