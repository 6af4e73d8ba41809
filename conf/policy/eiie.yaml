_target_: trl_trading.policies.EIIE
hidden: [32, 32]
activation: relu
channels: 8
kernel: 3
