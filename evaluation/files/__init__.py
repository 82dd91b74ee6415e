"""Read users' tables and the folders that runs write."""
