# @package _global_
defaults:
  - override /env: risk
  - override /policy: shared
  - override /loss: pathwise

members: 3
refit: true
selection: profitable
env:
  short: true
  leverage: 10.0
  delist_after: 60
transforms:
  window: null
  indicators: null
  account: null
  columns:
    names: ${trl.without:${data.features},carry}
    spans: [1, 4, 16]
  scaled_returns:
    _target_: trl_trading.transforms.ScaledReturns
    horizons: [2, 5, 10, 21, 63, 126, 252]
    volatility_bars: 60
    carry: carry
    carry_bars: 63
    relative: true
    constant: true
    clip: 2.0
    spans: [1, 4, 16]
  risk_model:
    _target_: trl_trading.transforms.RiskModel
    shrinkage: 0.6
