# @package _global_
loss:
  lr: 0.0005
  batch_size: 256
  buffer_size: 50000
