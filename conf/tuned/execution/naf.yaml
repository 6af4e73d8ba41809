defaults: [/tuned/generic/naf@_here_, _self_]
gamma: 1.0
