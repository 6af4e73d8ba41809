_target_: trl_trading.losses.IQL
lr: 0.003
schedule: linear
max_grad_norm: 1.0
sparsity: 0.15
terms: {}
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
demonstrations: null
demonstration_frames: 100000
batch_size: 1024
gamma: 0.9
tau: 0.02
expectile: 0.7
inverse_temperature: 3.0
