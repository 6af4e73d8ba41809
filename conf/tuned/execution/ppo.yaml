defaults: [/tuned/generic/ppo@_here_, _self_]
gamma: 1.0
