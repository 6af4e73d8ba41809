_target_: trl_trading.strategies.Fixed
weights: null  # each asset's fraction of equity, as in {SPY:0.6,AGG:0.4}
