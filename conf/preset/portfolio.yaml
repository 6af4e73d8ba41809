# @package _global_
defaults:
  - override /policy: eiie
  - override /loss: pathwise

frames: 200000
env:
  num_envs: 64
transforms:
  window:
    size: 30
  indicators: null
