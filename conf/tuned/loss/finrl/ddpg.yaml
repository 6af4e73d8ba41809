# @package _global_
frames: 10000
loss:
  lr: 0.0005
  batch_size: 256
  buffer_size: 50000
  epochs: 16.0
  noise_kind: normal
