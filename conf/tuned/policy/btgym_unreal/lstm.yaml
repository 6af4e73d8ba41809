# @package _global_
policy:
  hidden: [64, 64]
  feedback: true
