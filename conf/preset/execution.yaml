# @package _global_
defaults:
  - override /env: execution
  - override /loss: pathwise

selection: last
