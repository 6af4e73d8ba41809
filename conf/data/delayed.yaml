defaults: [common, _self_]
_target_: trl_trading.data.Delayed
features: [signal]
bars: 40000
delay: 4  # bars from the signal to the return that it predicts
strength: 0.01
volatility: 0.005
seed: 0
