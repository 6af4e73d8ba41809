# @package _global_
env:
  position_volatility: 0.5
