defaults: [/tuned/generic/on_policy@_here_, _self_]
epochs: 8
