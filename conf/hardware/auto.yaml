# Tether picks the device, and then the best precision and kernels that it has.
device: auto
precision: auto
attention: auto
optimizer: auto
