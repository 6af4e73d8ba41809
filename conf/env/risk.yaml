defaults: [account, _self_]
_target_: trl_trading.envs.Risk
position_volatility: 0.2  # the yearly volatility that an action of 1 gives an equal share of equity
volatility_bars: 60  # that volatility is estimated from
max_weight: null  # of one asset; null is max_gross
max_gross: null  # the most that the weights' sizes add up to; null is the leverage
