seed: 0
device: cpu
threads: 1
compile: false
frames: 128
validate_every: 40320
checkpoint_every: null
init: null
members: 2
refit: true
selection: last
audit: true
out: ensemble
data:
  valid_start: null
  test_start: null
  index: null
  features: []
  _target_: trl_trading.data.Files
  path: null
  sample: stocks
  adjust: true
  stamp: null
  bar: null
  assets: null
  start: '2010-01-01'
  end: '2010-06-30'
  series: null
  fields: {}
  info: null
  universe: null
  values: prices
  calendar: null
  repair: true
  drop_suspects: false
  columns: {}
  date_format: null
  timezone: null
  decimal: null
  encoding: null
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
  short: true
  leverage: 10.0
  maintenance_margin: 0.0
  futures: false
  roll_cost: 0.0
  max_net: null
  max_beta: null
  beta_bars: null
  max_group: {}
  target_volatility: null
  volatility_bars: 5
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
  delist_after: 60
  delist_haircut: 0.0
  timezone: null
  session: null
  flatten_at: null
  max_drawdown: null
  profit_target: null
  max_turbulence: null
  turbulence_bars: null
  _target_: trl_trading.envs.Risk
  position_volatility: 1.0
  max_weight: null
  max_gross: null
transforms:
  window: null
  indicators: null
  columns:
    _target_: trl_trading.transforms.Columns
    names: []
    spans:
    - 1
    - 4
    - 16
  account: null
  normalize:
    _target_: trl_trading.transforms.Normalize
    clip: 5.0
  reward:
    _target_: trl_trading.transforms.LogReturn
    scale: 100.0
  scaled_returns:
    _target_: trl_trading.transforms.ScaledReturns
    horizons:
    - 1
    - 5
    volatility_bars: 5
    carry: carry
    relative: true
    spans:
    - 1
    - 4
    - 16
policy:
  _target_: trl_trading.policies.SharedMLP
  hidden: []
  activation: tanh
loss:
  _target_: trl_trading.losses.Pathwise
  lr: 0.05
  schedule: linear
  max_grad_norm: 1.0
  sparsity: 0.3
  terms: {}
  optimizer:
    _target_: torch.optim.Adam
    _partial_: true
  horizon: 8
  objective: sharpe
  risk_aversion: null
  worst_window: 0.2
  volatility: 0.1
collector:
  _target_: trl_trading.training.Single
  frames_per_batch: null
logger:
  _target_: trl_trading.training.Logger
strategy: {}
baselines: null
benchmark:
- buy_and_hold
