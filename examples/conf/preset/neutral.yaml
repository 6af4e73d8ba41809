# @package _global_
# A monthly, sector-neutral, long-short book. It needs data.path, and data.info with a sector column.
defaults:
  - override /policy: eiie
  - override /loss: pathwise

frames: 20000
test_bars: 504  # for walkforward

env:
  num_envs: 64
  decide_every: 1M
  short: true
  leverage: 2.0
  max_weight: 0.2
  max_group:
    sector: 0.0
  cash_rate: 0.02
  short_rate: 0.015
  borrow_rate: 0.003
