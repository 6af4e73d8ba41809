# @package _global_
policy:
  hidden: [32, 32]
