defaults: [/tuned/generic/crossq@_here_, _self_]
gamma: 1.0
