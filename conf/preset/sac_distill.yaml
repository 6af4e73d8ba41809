# @package _global_
defaults:
  - override /loss: sac

frames: 100000
loss:
  terms:
    student:
      _target_: trl_trading.losses.Student
      hidden: [16]
