device: cpu
precision: fp32
attention: auto
optimizer: auto
