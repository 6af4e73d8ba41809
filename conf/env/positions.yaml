defaults: [account, _self_]
_target_: trl_trading.envs.Positions
levels: null
