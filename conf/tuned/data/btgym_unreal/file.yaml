# @package _global_
data:
  sample: fx
