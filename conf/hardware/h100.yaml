# Also for an H200. Without the flash-attn-3 extra, the run warns once and uses SDPA.
device: cuda
precision: bf16
attention: flash_attention_3
optimizer: fused
