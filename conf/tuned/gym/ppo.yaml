defaults: [gym/on_policy@_here_, _self_]
epochs: 8
