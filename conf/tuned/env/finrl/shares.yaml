# @package _global_
env:
  max_shares: 10000
