# One task per run, on the Ray cluster that this machine belongs to or RAY_ADDRESS names.
# CPUs and GPUs follow the runs' settings.
defaults: [ray, _self_]
ray:
  init:
    address: auto
    object_store_memory: null  # the cluster has set its own
