"""Confidence intervals, and the verdicts of comparisons and contests."""
