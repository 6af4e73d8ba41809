_target_: trl_trading.policies.Attention
hidden: [32]
activation: relu
channels: 8
kernel: 3
heads: 2
