# @package _global_
frames: 60480
validate_every: 20160
env:
  num_envs: 8
loss:
  objective: sharpe
  horizon: 252
  lr: 0.02
  sparsity: 0.0
