# One Slurm job per run. Set hydra.launcher.partition. CPUs and GPUs follow the runs' settings.
defaults: [submitit_slurm, _self_]
mem_gb: 8
timeout_min: 240
