# @package _global_
defaults:
  - override /env: brackets

frames: 300000

env:
  cash: 10000.0
  fee: 0.0005
  short: true
  leverage: 3.0
  maintenance_margin: 0.005
  funding_rate: ${trl.unless_given:${oc.select:data.fields,null},funding,0.0001}
  loan_rate: 0.0  # a perpetual pays funding instead
  borrow_rate: 0.0

transforms:
  window:
    size: 24
  daily:
    _target_: trl_trading.transforms.TimeFrame
    bar: 1d
    size: 7
