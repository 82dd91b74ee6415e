"""The back end for Ampere and later GPUs. Only `trainer.kernels.choice` imports it, as it needs Triton."""
