"""Pass@k, Maj@k, Unique Correct Count and reports. Only UCC by embeddings needs torch."""

from evaluation.metrics.at_k import maj_at_k, pass_at_k, ucc_at_k

__all__ = ["maj_at_k", "pass_at_k", "ucc_at_k"]
