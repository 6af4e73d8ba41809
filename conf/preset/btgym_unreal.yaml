# @package _global_
defaults:
  - override /env: signals
  - override /policy: lstm

frames: 32768
validate_every: 16384

env:
  decide_every: 1h  # skip_frame
  cash: 2000.0
  fee: 0.0001
  short: true
  leverage: 10.0
  max_drawdown: 0.1
  profit_target: 0.1
  delist_after: 120

transforms:
  window: null
  indicators: null
  gradients:
    _target_: trl_trading.transforms.AverageGradients
    lengths: [16, 32, 64, 128, 256]
    window: 128  # time_dim
  history:
    _target_: trl_trading.transforms.AccountHistory
    size: 100  # avg_period
  reward:
    scale: 700.0
