defaults: [gym/on_policy]
