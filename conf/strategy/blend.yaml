_target_: trl_trading.strategies.Blend
parts: null    # names of strategies, functions such as mine.rule, or run folders
weights: null  # each part's share of the equity; null gives equal shares
