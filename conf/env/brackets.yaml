defaults: [account, _self_]
_target_: trl_trading.envs.Brackets
stops: [0.01, 0.03]  # the stop-loss distances to choose from, as fractions of the fill price
takes: [0.02, 0.06]  # the take-profit distances to choose from, as fractions of the fill price
size: 1.0  # the size of an entry, as a fraction of the asset's share of the buying power
