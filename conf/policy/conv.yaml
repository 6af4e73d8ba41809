_target_: trl_trading.policies.Conv
hidden: [64]
activation: relu
channels: 8
kernel: 3
