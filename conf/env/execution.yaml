# @package _global_
defaults:
  - override /task: execution
  - override /transforms: columns

env:
  _target_: trl_trading.envs.ExecutionEnv
  num_envs: 256
  size: 0.01
  benchmark: vwap
  start: null
  deadline: null
  risk_aversion: null
  fee: 0.0
  spread: 0.0002
  impact: null
  impact_exponent: 0.5
  lasting_impact: 0.0
  impact_decay: 0.0
  max_volume_share: null
  history: 20
