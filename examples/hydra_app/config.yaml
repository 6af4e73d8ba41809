defaults:
  - trl_trading  # all our keys and groups
  - override data: planted
  - _self_

hydra:
  searchpath: [pkg://trl_trading.conf]

patience: 3  # a key of this application's own

frames: 50000
data:
  bars: 10000
env:
  short: true
out: ${hydra:runtime.output_dir}/run
