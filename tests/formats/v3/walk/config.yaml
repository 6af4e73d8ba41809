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
selection: best
audit: true
out: walk
data:
  valid_start: null
  test_start: '2010-05-21'
  index: null
  features: []
  trusted: []
  _target_: trl_trading.data.Files
  path: null
  sample: stocks
  adjust: true
  stamp: null
  bar: null
  assets:
  - AAPL
  - IBM
  start: '2010-01-01'
  end: '2010-06-25'
  series: null
  fields: {}
  info: null
  universe: null
  fx: null
  values: prices
  calendar: null
  repair: true
  drop_suspects: null
  columns: {}
  date_format: null
  timezone: null
  decimal: null
  encoding: null
task:
  _target_: trl_trading.tasks.TradingTask
env:
  num_envs: 4
  decide_every: 1
  episode_bars: null
  start_days: null
  start_at: null
  max_gap: null
  cash: 100000.0
  currency: null
  holdings: null
  fill: next_open
  order_type: market
  limit_offset: 0.0
  maker_fee: null
  tick_size: null
  fee: null
  sell_fee: null
  min_fee: 0.0
  spread: null
  impact: 0.0
  max_volume_share: null
  short: false
  leverage: 1.0
  maintenance_margin: 0.0
  futures: false
  roll_cost: null
  max_net: null
  max_beta: null
  beta_bars: null
  max_group: {}
  target_volatility: null
  volatility_bars: null
  lot_size: null
  rounding: nearest
  multiplier: null
  min_trade: 0.0
  no_trade_band: 0.0
  cash_rate: null
  loan_rate: null
  short_rate: null
  borrow_rate: null
  funding_rate: null
  funding_hours: null
  rate_unit: null
  check_rates: true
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
    names: []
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
  lr: 0.05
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
