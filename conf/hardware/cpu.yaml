device: cpu
precision: fp32
attention: sdpa
optimizer: auto
