"""The operations that the fast path and the built-in sampler use, and three back ends that carry them out."""
