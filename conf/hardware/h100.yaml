# Sized for 80 GB; also for an H200. Where FlashAttention 3 cannot be had, the run warns once and takes the next kernel.
device: cuda
precision: bf16
attention: flash_attention_3 # needs the flash-attn-3 extra
optimizer: fused
sample_rows: 1024 # the whole default rollout at once
pass_tokens: 8192 # about 20 GB of activations at 1.5B, and 43 GB at 7B
