defaults: [common, _self_]
_target_: trl_trading.data.Slow
features: [signal]
bars: 10000
num_assets: 30
correlation: 0.015
persistence: 0.99
seed: 0
groups: 1
within_groups: 0.0
