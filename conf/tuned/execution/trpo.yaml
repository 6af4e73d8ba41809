defaults: [/tuned/generic/trpo@_here_, _self_]
gamma: 1.0
