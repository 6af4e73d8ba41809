defaults: [/tuned/generic/sac@_here_, _self_]
gamma: 1.0
