# @package _global_
defaults:
  - override /task: generic
  - override /data: null
  - override /transforms: null

env:
  _target_: trl_trading.envs.Gym
  id: ???  # the gymnasium env
  num_envs: 8  # the number of parallel envs
  video: false  # film an episode of the test
  options: {}  # passed to gymnasium.make
