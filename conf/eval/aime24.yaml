# AIME 2024 has only 30 problems, so each needs many samples.
name: HuggingFaceH4/aime_2024
split: train
samples: 32
