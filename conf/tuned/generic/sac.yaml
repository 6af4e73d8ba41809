defaults: [/tuned/generic/off_policy@_here_, _self_]
temperature: 0.2
