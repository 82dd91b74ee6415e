"""Pass@k, Maj@k and Unique Correct Count, computed from graded samples."""
