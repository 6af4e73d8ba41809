# @package _global_
policy:
  hidden: []
