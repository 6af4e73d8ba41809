defaults: [common, _self_]
_target_: trl_trading.data.Planted
features: [signal]
bars: 160000  # how many to make
num_assets: 1  # each with a signal of its own
strength: 0.001   # the next return that a signal of 1 predicts
volatility: 0.01  # of the rest of the return
seed: 0           # of the market; the run's own seed does not change it
