defaults: [/tuned/generic/on_policy@_here_, _self_]
lmbda: 1.0
