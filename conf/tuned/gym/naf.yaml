defaults: [gym/off_policy, _self_]
noise: 0.2
