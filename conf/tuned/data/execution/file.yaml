# @package _global_
data:
  sample: intraday
