_target_: trl_trading.policies.MLP
hidden: [64, 64]
activation: relu
