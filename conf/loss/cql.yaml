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
alpha_init: 0.005  # the weight of entropy at the start
loss_function: l2  # of the critics' errors
min_q_weight: 1.0  # of the penalty on the values of actions that were not shown
num_random: 2  # actions sampled from each source for that penalty
