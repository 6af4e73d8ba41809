defaults: [/tuned/generic/off_policy@_here_, _self_]
epsilon: 0.05
