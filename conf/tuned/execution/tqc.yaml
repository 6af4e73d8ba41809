defaults: [/tuned/generic/tqc@_here_, _self_]
gamma: 1.0
