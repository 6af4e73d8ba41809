defaults: [/tuned/generic/td3@_here_, _self_]
gamma: 1.0
