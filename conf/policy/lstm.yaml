_target_: trl_trading.policies.LSTM
hidden: [64]  # the width of each recurrent layer
activation: relu
feedback: false  # also see the last action and reward
