# Shared by `study` and `benchmark`. A stopped batch resumes if it is given the same output.
defaults:
  - command
  - _self_

output: null  # by default, a new directory under runs/
workers: null  # the number of single-threaded processes; by default, one per core
overwrite: false
