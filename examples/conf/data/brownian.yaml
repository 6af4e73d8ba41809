defaults: [common, _self_]
_target_: hedging.Brownian
seed: 0
