# @package _global_
defaults:
  - override /task: generic
  - override /transforms: null

env:
  _target_: ???  # a batched TorchRL env; give its own arguments as +env.NAME=VALUE
  num_envs: null  # the number of parallel envs, if it takes that; null is its own default
