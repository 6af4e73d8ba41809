_target_: trl_trading.policies.Attention
hidden: [32]  # the width of each dense layer
activation: relu
channels: 8
kernel: 3
heads: 2  # the number of attention heads
