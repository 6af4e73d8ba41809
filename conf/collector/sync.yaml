_target_: trl_trading.training.Sync
workers: 2  # the number of worker processes, which divide env.num_envs among them
frames_per_batch: null  # over all workers; null takes what suits the loss
