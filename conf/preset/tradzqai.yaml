# @package _global_
defaults:
  - override /env: signals

frames: 100000
validate_every: 25000

env:
  cash: 10000.0
  fee: 0.0
  spread: 0.0001
  multiplier: 10000.0
  short: true
  leverage: 10.0
  maintenance_margin: 0.05
  flatten_at: "17:00"

transforms:
  stop:
    _target_: trl_trading.transforms.StopLoss
    distance: 0.002
    cooldown: 0
  reward:
    scale: 1000.0
