defaults: [planted, _self_]
strength: 0.0
