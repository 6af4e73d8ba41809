# @package _global_
defaults:
  - override /env: custom
  - override /loss: pathwise
  - override /data: brownian

task:
  _target_: hedging.HedgingTask
env:
  _target_: hedging.Hedging
  cost: 0.0005
  risk_aversion: 10.0
loss:
  horizon: 21
frames: 2_000_000
