defaults: [gym/off_policy, _self_]
temperature: 0.2
