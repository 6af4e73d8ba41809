defaults: [account, _self_]
_target_: trl_trading.envs.Brackets
stops: [0.01, 0.03]
takes: [0.02, 0.06]
size: 1.0
