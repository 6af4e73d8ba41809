_target_: trl_trading.training.Single
frames_per_batch: null  # null takes what suits the loss
