# The default of `lr` follows the optimiser, the adapter and the command: see docs/optimisers.md.
name: adamw
