defaults: [/tuned/generic/reinforce@_here_, _self_]
gamma: 1.0
