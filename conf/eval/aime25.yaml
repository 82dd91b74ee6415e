# AIME 2025 has 30 problems.
name: math-ai/aime25
samples: 32
