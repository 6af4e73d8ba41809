# One task per run, on the Ray cluster that this machine belongs to or RAY_ADDRESS names.
defaults: [ray, _self_]
ray:
  init:
    address: auto
  remote:
    num_cpus: ${threads}
