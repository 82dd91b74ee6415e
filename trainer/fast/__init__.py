"""The fast path: one decoder for dense Llama and Qwen models, which both the trainer and the sampler run."""
