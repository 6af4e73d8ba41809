_target_: trl_trading.losses.Reinforce
lr: 0.0005
schedule: linear
max_grad_norm: 1.0
sparsity: 0.15
terms: {}
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
gamma: 0.9
lmbda: 1.0
batch_size: 1024
epochs: 1
critic_coeff: null
