defaults: [account, _self_]
_target_: trl_trading.envs.Weights
max_weight: null  # of one asset; null is max_gross
max_gross: null  # the most that the weights' sizes add up to; null is the leverage
