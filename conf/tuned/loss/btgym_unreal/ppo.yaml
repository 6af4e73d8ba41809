# @package _global_
loss:
  gamma: 0.99
  lmbda: 0.95
  terms:
    reward:
      _target_: trl_trading.losses.RewardPrediction
    value:
      _target_: trl_trading.losses.ValueReplay
    control:
      _target_: trl_trading.losses.FeatureControl
