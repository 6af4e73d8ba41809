_target_: trl_trading.training.Sync
workers: 2  # processes, which share env.num_envs
frames_per_batch: null  # over all workers; null takes what suits the loss
