defaults: [/tuned/generic/redq@_here_, _self_]
gamma: 1.0
