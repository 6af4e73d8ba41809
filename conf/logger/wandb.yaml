_target_: trl_trading.training.WandB
project: trl-trading
offline: false
