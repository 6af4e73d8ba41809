_target_: trl_trading.policies.SharedMLP
hidden: [16]  # the width of each dense layer; [] is a linear policy
activation: tanh
