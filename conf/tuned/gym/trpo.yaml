defaults: [gym/on_policy, _self_]
batch_size: 2048
