# @package _global_
defaults:
  - override /data: null
  - override /transforms: null

env:
  _target_: trl_trading.envs.Gym
  id: ???
  num_envs: 8
  video: false  # film an episode of the test
  options: {}  # passed to gymnasium.make
