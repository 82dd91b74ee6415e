"""The plain path of the update, which runs any model of transformers: packed, and with the head in slices."""
