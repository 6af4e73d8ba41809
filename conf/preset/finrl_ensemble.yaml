# @package _global_
defaults:
  - /tuned/finrl_market
  - override /env: shares

candidates: [ppo, a2c, ddpg]
test_bars: 63
valid_bars: 63
frames: 20000
validate_every: 10000
