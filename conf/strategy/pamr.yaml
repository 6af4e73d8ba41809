_target_: trl_trading.strategies.pamr
epsilon: 0.5  # the gross return of a bar that it aims at
