"""Every random choice derives from the run's seed and from where it is made, so no generator has state to save."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Hash the parts into 63 bits, which fit an int64 tensor."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
