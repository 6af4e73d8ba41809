defaults: [generic/on_policy@_here_]
