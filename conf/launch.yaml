# @package _global_
# Hydra writes no logs and changes no folder: each command writes its own `out`.
defaults:
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  output_subdir: null
  job:
    chdir: false
    name: launch  # by which a sweep knows its own multirun.yaml
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: .
