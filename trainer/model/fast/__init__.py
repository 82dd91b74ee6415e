"""The fast path of the update, for dense Llama and Qwen models: a packed forward pass, and a head in slices."""
