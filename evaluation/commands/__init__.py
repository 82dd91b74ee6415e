"""The commands `score`, `compare` and `report`."""
