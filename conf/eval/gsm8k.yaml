name: openai/gsm8k
subset: main
