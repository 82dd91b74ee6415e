# Stop ids, LoRA targets and limits are read from the model itself, so model.name may name any other model.
name: Qwen/Qwen2.5-Math-1.5B
