_target_: trl_trading.losses.TRPO
lr: 0.0005
schedule: linear
max_grad_norm: 1.0
sparsity: 0.15
terms: {}
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
gamma: 0.9
lmbda: 0.5
batch_size: 8192
epochs: 1
critic_coeff: null
max_kl: 0.005
damping: 0.3
