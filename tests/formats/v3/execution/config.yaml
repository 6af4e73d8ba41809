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
out: execution
data:
  valid_start: null
  test_start: null
  index: null
  features: []
  trusted: []
  _target_: trl_trading.data.Files
  path: null
  sample: intraday
  adjust: true
  stamp: null
  bar: null
  assets:
  - RANDOM_0
  start: null
  end: '2024-02-29'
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
  _target_: trl_trading.tasks.ExecutionTask
env:
  _target_: trl_trading.envs.ExecutionEnv
  num_envs: 4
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
transforms:
  columns:
    _target_: trl_trading.transforms.Columns
    names: []
  normalize:
    _target_: trl_trading.transforms.Normalize
    clip: 5.0
policy:
  _target_: trl_trading.policies.MLP
  hidden:
  - 4
  activation: relu
loss:
  _target_: trl_trading.losses.PPO
  lr: 0.001
  schedule: linear
  max_grad_norm: 1.0
  sparsity: 0.0
  terms: {}
  optimizer:
    _target_: torch.optim.Adam
    _partial_: true
  gamma: 1.0
  lmbda: 0.95
  batch_size: 256
  epochs: 8
  critic_coeff: null
  clip: 0.2
  entropy: 0.0
collector:
  _target_: trl_trading.training.Single
  frames_per_batch: null
logger:
  _target_: trl_trading.training.Logger
strategy: {}
baselines: null
benchmark:
- buy_and_hold
