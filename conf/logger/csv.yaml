_target_: trl_trading.training.Logger
