# All our keys. A Hydra application of your own can name this in its defaults.
defaults:
  - _self_
  - task: trading  # builds the env, and validates and tests a policy; the env's option chooses it
  - data: file
  - transforms: default
  - env: weights
  - policy: mlp
  - loss: ppo
  - optional tuned@loss: ${task}/${loss}  # the loss's settings for another kind of task
  - optional tuned/data@_global_: ${task}/${data}
  - strategy: none  # a rule or a supervised model to trade in place of a policy
  - collector: single
  - logger: csv
  - preset: null  # docs/presets.md
  # What a preset sets for one option alone, since Hydra would merge it into any other.
  - optional tuned/data: ${preset}/${data}
  - optional tuned/env: ${preset}/${env}
  - optional tuned/policy: ${preset}/${policy}
  - optional tuned/loss: ${preset}/${loss}

seed: 0  # the random seed of the initial weights, the episodes and exploration
device: cpu  # cpu, cuda or cuda:N
threads: 1            # torch's CPU threads; the same seed gives the same weights at the same count
compile: false        # torch.compile the networks; it pays off only in long runs
frames: null          # the training budget, in env steps over all accounts; null is the loss's default
validate_every: null  # frames between validations; null is a twentieth of the budget
checkpoint_every: null  # frames between checkpoints; null is every 30 seconds
init: null            # a run whose policy and statistics training starts from
members: 1            # train this many seeds, and trade the mean of their actions as one policy
refit: false          # fit the chosen policy again, on the training and validation periods together
selection: best       # which policy a fit keeps: best, significant, last or profitable
baselines: null       # the strategies or runs beside the agent; null takes those that suit the account
benchmark: [buy_and_hold]  # what the verdict's alpha is measured against: baselines, or files of factor returns
audit: true           # check your own parts and columns for look-ahead before training
out: null             # the folder to write; null makes a new one under runs/
