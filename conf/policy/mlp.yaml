_target_: trl_trading.policies.MLP
hidden: [64, 64]  # the width of each dense layer
activation: relu  # the activation function after each dense layer
