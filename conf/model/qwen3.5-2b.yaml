# Linear attention, so it takes the plain path. Unsafe in fp16. prompt.thinking switches its think block.
name: Qwen/Qwen3.5-2B
