# A V100 has neither bf16 nor FlashAttention, and little memory. On the 16 GB GPU, add adapter=lora.
device: cuda
precision: fp16 # The loss is scaled.
attention: sdpa
optimizer: paged_8bit # This needs the bitsandbytes extra.
gradient_checkpointing: true
