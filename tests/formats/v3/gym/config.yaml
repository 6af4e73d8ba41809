seed: 0
device: cpu
threads: 1
compile: false
frames: 128
validate_every: null
checkpoint_every: null
init: null
members: 1
refit: false
selection: best
audit: true
out: gym
data: {}
task:
  _target_: trl_trading.tasks.GenericTask
env:
  _target_: trl_trading.envs.Gym
  id: Pendulum-v1
  num_envs: 2
  video: false
  options: {}
transforms: null
policy:
  _target_: trl_trading.policies.MLP
  hidden:
  - 4
  activation: relu
loss:
  _target_: trl_trading.losses.PPO
  lr: 0.001
  schedule: linear
  max_grad_norm: 1.0
  sparsity: 0.0
  terms: {}
  optimizer:
    _target_: torch.optim.Adam
    _partial_: true
  gamma: 0.99
  lmbda: 0.95
  batch_size: 256
  epochs: 8
  critic_coeff: null
  clip: 0.2
  entropy: 0.0
collector:
  _target_: trl_trading.training.Single
  frames_per_batch: 64
logger:
  _target_: trl_trading.training.Logger
strategy: {}
baselines: null
benchmark:
- buy_and_hold
