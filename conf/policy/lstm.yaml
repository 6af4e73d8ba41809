_target_: trl_trading.policies.LSTM
hidden: [64]  # a recurrent layer for each
activation: relu
feedback: false  # also see the last action and reward
