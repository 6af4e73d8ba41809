defaults: [account, _self_]
_target_: trl_trading.envs.Signals
stake: null  # the units in one order; null divides the buying power evenly
max_stakes: 4  # the maximum number of stakes in one position
