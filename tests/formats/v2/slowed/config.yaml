seed: 0
device: cpu
threads: 1
compile: false
frames: 128
validate_every: null
checkpoint_every: null
init: null
members: 1
refit: false
selection: significant
audit: true
out: slowed
data:
  valid_start: null
  test_start: null
  index: null
  features:
  - signal
  _target_: trl_trading.data.Planted
  bars: 120
  num_assets: 2
  strength: 0.001
  volatility: 0.01
  seed: 0
env:
  num_envs: 4
  decide_every: 1
  episode_bars: null
  start_days: null
  start_at: null
  max_gap: null
  cash: 100000.0
  holdings: null
  fill: next_open
  fee: 0.001
  sell_fee: null
  min_fee: 0.0
  spread: 0.0
  impact: 0.0
  max_volume_share: null
  short: false
  leverage: 1.0
  maintenance_margin: 0.0
  futures: false
  roll_cost: 0.0
  max_net: null
  max_beta: null
  beta_bars: null
  max_group: {}
  target_volatility: null
  volatility_bars: null
  lot_size: null
  multiplier: 1.0
  min_trade: 0.0
  no_trade_band: 0.0
  cash_rate: 0.0
  loan_rate: 0.0
  short_rate: 0.0
  borrow_rate: 0.0
  funding_rate: 0.0
  funding_hours: 8.0
  delist_after: 20
  delist_haircut: 0.0
  timezone: null
  session: null
  flatten_at: null
  max_drawdown: null
  profit_target: null
  max_turbulence: null
  turbulence_bars: null
  _target_: trl_trading.envs.Weights
  max_weight: null
  max_gross: null
transforms:
  window:
    _target_: trl_trading.transforms.ReturnWindow
    size: 8
  indicators:
    _target_: trl_trading.transforms.Indicators
    names:
    - macd
    - rsi_14
    - close_60_sma
    - volatility_20
    scale_free: true
  columns:
    _target_: trl_trading.transforms.Columns
    names:
    - signal
  account:
    _target_: trl_trading.transforms.AccountState
  normalize:
    _target_: trl_trading.transforms.Normalize
    clip: 5.0
  reward:
    _target_: trl_trading.transforms.LogReturn
    scale: 100.0
policy:
  _target_: trl_trading.policies.MLP
  hidden:
  - 4
  activation: relu
loss:
  _target_: trl_trading.losses.PPO
  lr: 0.0005
  schedule: linear
  max_grad_norm: 1.0
  sparsity: 0.3
  terms: {}
  optimizer:
    _target_: torch.optim.Adam
    _partial_: true
  gamma: 0.9
  lmbda: 0.5
  batch_size: 1024
  epochs: 2
  critic_coeff: null
  clip: 0.2
  entropy: 0.0
collector:
  _target_: trl_trading.training.Single
  frames_per_batch: 64
logger:
  _target_: trl_trading.training.Logger
strategy: {}
baselines: null
benchmark:
- buy_and_hold
