# One Slurm job per run. Set hydra.launcher.partition, and gpus_per_node with device=cuda.
defaults: [submitit_slurm, _self_]
cpus_per_task: ${threads}
mem_gb: 8
timeout_min: 240
