# This model is small enough to train on a CPU.
name: HuggingFaceTB/SmolLM2-135M-Instruct
