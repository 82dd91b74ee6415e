# AMC 2023 has 40 problems.
name: math-ai/amc23
samples: 32
