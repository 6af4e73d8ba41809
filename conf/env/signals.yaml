defaults: [account, _self_]
_target_: trl_trading.envs.Signals
stake: null  # units in one order; null shares out the buying power
max_stakes: 4  # in one position
