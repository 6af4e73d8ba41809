defaults: [gym/off_policy, _self_]
epsilon: 0.05
