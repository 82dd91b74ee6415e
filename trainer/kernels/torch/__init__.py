"""The reference back end, in plain torch. It runs on every device, and the others are checked against it."""
