# @package _global_
env:
  position_volatility: 1.0
