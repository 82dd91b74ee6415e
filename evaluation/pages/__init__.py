"""Reports, charts and exported tables."""
