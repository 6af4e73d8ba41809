_target_: trl_trading.losses.Pathwise
lr: 0.005
schedule: linear
max_grad_norm: 1.0
sparsity: 0.15
terms: {}
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
horizon: 16
objective: reward
risk_aversion: null
worst_window: 0.0
volatility: null
