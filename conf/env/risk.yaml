defaults: [account, _self_]
_target_: trl_trading.envs.Risk
position_volatility: 0.2  # the yearly volatility that an action of 1 gives an equal share of equity
volatility_bars: 60  # the look-back for volatility, in bars
max_weight: null  # the maximum absolute weight of one asset; null is max_gross
max_gross: null  # the maximum sum of absolute weights; null is the leverage
