# @package _global_
env:
  stake: 2000.0
  max_stakes: 10
