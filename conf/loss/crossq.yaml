_target_: torchrl.objectives.CrossQLoss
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
priority: 0.0
# The loss's own arguments. Add any other with +loss.NAME=.
alpha_init: 0.005  # the initial entropy temperature
loss_function: l2  # the loss function of the critics
