defaults: [gym/on_policy, _self_]
epochs: 8
