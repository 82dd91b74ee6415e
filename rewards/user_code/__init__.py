"""Load, call and fingerprint the functions that users write, and report their errors."""
