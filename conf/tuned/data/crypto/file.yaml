# @package _global_
data:
  sample: crypto
