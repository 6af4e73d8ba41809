# @package _global_
frames: 241920
validate_every: 120960
env:
  num_envs: 4
loss:
  objective: sharpe
  horizon: 756
  worst_window: 0.2
  volatility: 0.1
  lr: 0.05
  sparsity: 0.3
