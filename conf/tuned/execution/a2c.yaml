defaults: [/tuned/generic/a2c@_here_, _self_]
gamma: 1.0
