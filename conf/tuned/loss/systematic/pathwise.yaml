# @package _global_
frames: 161280
validate_every: 40320
env:
  num_envs: 8
loss:
  objective: sharpe
  horizon: 252
  worst_window: 0.2
  volatility: 0.1
  lr: 0.05
  sparsity: 0.3
