_target_: trl_trading.losses.PPO
lr: 0.0005
schedule: linear
max_grad_norm: 1.0
sparsity: 0.3
terms: {}
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
gamma: 0.9
lmbda: 0.5
batch_size: 1024
epochs: 2
critic_coeff: null
clip: 0.2
entropy: 0.0
