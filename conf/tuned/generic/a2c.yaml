defaults: [/tuned/generic/on_policy@_here_]
