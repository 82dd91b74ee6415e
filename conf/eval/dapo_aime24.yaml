# This is AIME 2024 in DAPO's prompt. The set stores its 30 problems 32 times, but here each is sampled 32 times.
name: BytedTsinghua-SIA/AIME-2024
split: train
unique: true
samples: 32
