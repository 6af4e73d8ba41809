defaults: [gym/on_policy, _self_]
lmbda: 1.0
