# The model has linear attention, so it takes the plain path. It is unsafe in fp16.
# prompt.thinking turns its think block on or off.
name: Qwen/Qwen3.5-2B
