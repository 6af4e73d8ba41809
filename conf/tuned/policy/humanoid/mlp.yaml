# @package _global_
policy:
  hidden: [256, 256]
  activation: tanh
