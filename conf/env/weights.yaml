defaults: [account, _self_]
_target_: trl_trading.envs.Weights
max_weight: null  # the maximum absolute weight of one asset; null is max_gross
max_gross: null  # the maximum sum of absolute weights; null is the leverage
