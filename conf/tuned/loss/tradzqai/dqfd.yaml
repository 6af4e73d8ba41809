# @package _global_
loss:
  demonstrations: buy_and_hold
  demonstration_frames: 20000
