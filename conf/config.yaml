defaults: [launch, trl_trading, _self_]
