# @package _global_
loss:
  optimizer:
    _target_: torch.optim.AdamW
    weight_decay: 1.0
