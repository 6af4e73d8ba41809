_target_: trl_trading.policies.Conv
hidden: [64]  # the width of each dense layer
activation: relu
channels: 8  # the channels of each convolution along a window
kernel: 3  # the bars that a convolution spans
