defaults: [slow, _self_]
correlation: 0.01
groups: 3
within_groups: 0.7
