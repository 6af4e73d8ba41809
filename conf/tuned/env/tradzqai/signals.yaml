# @package _global_
env:
  stake: 1.0
  max_stakes: 5
