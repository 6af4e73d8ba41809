defaults: [account, _self_]
_target_: trl_trading.envs.Shares
max_shares: 100  # the shares that an action of 1 buys
