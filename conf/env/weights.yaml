defaults: [account, _self_]
_target_: trl_trading.envs.Weights
max_weight: null
max_gross: null
