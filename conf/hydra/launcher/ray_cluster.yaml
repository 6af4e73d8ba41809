# One task per run, on the Ray cluster that this machine belongs to or RAY_ADDRESS names.
defaults: [ray, _self_]
ray:
  init:
    address: auto
    object_store_memory: null  # the cluster has set its own
  remote:
    num_cpus: ${threads}
