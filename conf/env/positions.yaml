defaults: [account, _self_]
_target_: trl_trading.envs.Positions
levels: null  # the positions to choose from; null is flat, long and any short
