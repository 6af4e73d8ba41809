defaults: [account, _self_]
_target_: trl_trading.envs.Signals
stake: null
max_stakes: 4
