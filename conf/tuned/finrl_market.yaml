# @package _global_
env:
  num_envs: 64
  cash: 1000000.0
  fee: 0.001
  fill: close
  max_turbulence: 140.0

transforms:
  window: null
  indicators:
    names: [macd, boll_ub, boll_lb, rsi_30, cci_30, dx_30, close_30_sma, close_60_sma]
  turbulence:
    _target_: trl_trading.transforms.Turbulence
  reward:
    _target_: trl_trading.transforms.Profit
    scale: 0.0001
