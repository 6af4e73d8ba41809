# @package _global_
# With the plain settings, which suit a million frames, it stays nearly all in cash.
loss:
  lr: 0.005
  epochs: 4
