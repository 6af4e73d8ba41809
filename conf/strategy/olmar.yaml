_target_: trl_trading.strategies.olmar
window: 5  # the bars in the moving average
epsilon: 10.0  # the gross return of a bar that it aims at
