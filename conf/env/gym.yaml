# @package _global_
defaults:
  - override /data: null
  - override /transforms: null

env:
  _target_: trl_trading.envs.Gym
  id: ???  # the gymnasium env
  num_envs: 8  # copies of the env
  video: false  # film an episode of the test
  options: {}  # passed to gymnasium.make
