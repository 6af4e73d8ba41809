defaults: [gym/on_policy@_here_]
