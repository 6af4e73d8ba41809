defaults: [common, _self_]
_target_: trl_trading.data.Planted
features: [signal]
bars: 160000  # the number of bars to generate
num_assets: 1  # the number of assets, each with its own signal
strength: 0.001   # the next return that a signal of 1 predicts
volatility: 0.01  # the standard deviation of the noise in a bar's return
seed: 0           # the market's random seed, which is independent of the run's seed
