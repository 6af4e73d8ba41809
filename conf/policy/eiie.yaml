_target_: trl_trading.policies.EIIE
hidden: [32, 32]  # the width of each dense layer
activation: relu
channels: 8
kernel: 3
