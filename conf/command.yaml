# Shared by every command. Each command creates its output directory, so Hydra writes nothing.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

device: auto  # auto, cpu, cuda or cuda:N

hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
  help:
    app_name: bridgematch
