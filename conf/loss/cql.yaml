_target_: torchrl.objectives.CQLLoss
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
# The loss's own arguments. Add any other with +loss.NAME=.
alpha_init: 0.005  # the initial entropy temperature
loss_function: l2  # the loss function of the critics
min_q_weight: 1.0  # the weight of the conservative penalty
num_random: 2  # the actions sampled from each distribution for the conservative penalty
