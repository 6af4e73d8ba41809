# @package _global_
loss:
  n_steps: 3
  auto_temperature: true
