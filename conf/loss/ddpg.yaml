_target_: trl_trading.losses.DDPG
lr: 0.001
schedule: linear
max_grad_norm: 1.0
sparsity: 0.15
terms: {}
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
gamma: 0.9
batch_size: 1024
epochs: 4.0
buffer_size: 500000
n_steps: 1
tau: 0.02
priority: 0.0
noise: 0.7
noise_kind: normal
