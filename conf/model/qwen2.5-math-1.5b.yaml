# Stop ids, LoRA targets and limits are read from the model itself, so model.name may be any other.
name: Qwen/Qwen2.5-Math-1.5B
