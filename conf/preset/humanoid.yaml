# @package _global_
defaults:
  - override /env: gym
  - override /collector: sync
  - override /logger: tensorboard

frames: 200000
validate_every: 20000

env:
  id: Humanoid-v5
  video: true

transforms:
  standardize:
    _target_: trl_trading.transforms.Standardize
    steps: 200
    clip: 10.0
