defaults: [/tuned/generic/on_policy@_here_, _self_]
batch_size: 2048
