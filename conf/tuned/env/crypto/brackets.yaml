# @package _global_
env:
  stops: [0.02, 0.05]
  takes: [0.04, 0.1]
  size: 0.5
