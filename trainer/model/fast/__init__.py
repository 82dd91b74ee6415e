"""The fast path of the update: a packed forward pass and a sliced head, for dense Llama and Qwen models."""
