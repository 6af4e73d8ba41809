# @package _global_
collector:
  frames_per_batch: 2048
loss:
  lr: 0.0003
  epochs: 10
