# These sizes suit 80 GB, and so an H200 too. Without FlashAttention 3, the run warns once and takes the next kernel.
device: cuda
precision: bf16
attention: flash_attention_3 # This needs the flash-attn-3 extra.
optimizer: fused
sample_rows: 1024 # The whole default rollout is sampled at once.
pass_tokens: 8192 # A micro-batch's activations then take about 20 GB at 1.5B, and 43 GB at 7B.
