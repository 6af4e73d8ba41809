defaults: [/tuned/generic/ddpg@_here_, _self_]
gamma: 1.0
