defaults: [/tuned/generic/off_policy@_here_, _self_]
noise: 0.2
