"""The operations that the fast path and the built-in sampler are written against, and their back ends."""
