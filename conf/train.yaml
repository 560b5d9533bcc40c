defaults:
  - command
  - method: light_sbb
  - data: moons_8gaussians
  - codec: auto
  - preset: none
  - perturbation: none
  - heuristics: default
  - logger: csv
  - _self_
  - experiment: null  # a custom file under --config-dir; it overrides the groups and keys above

seed: 0
time_budget: null  # seconds of training, from which the network size and the steps are chosen
standardise: null  # quantiles, true (unit variance) or false; by default, quantiles for a table
kinds: null  # column types in place of the inferred ones, such as {age:count,dose:[0,5]}; or real for all
pca: null  # fit on this many principal components
unbalanced: false  # true learns growth and death; a number also sets their penalty weight
sizes: null  # the population size at each time, for unbalanced: rows, or a list; by default, equal
growth_model:  # for unbalanced=true
  eps_fraction: 0.1  # its eps, as a fraction of the variance per coordinate, unless method.eps is in the data's units
  penalty_ratio: 2.0  # its KL penalty weight, as a multiple of the total variance
  cluster_count: 200  # the number of clusters that represent the target
one_model: null  # true shares bridges among classes, and false fits one each; by default, true above 8 classes
check: true  # warn if a classifier distinguishes the outputs, or if mass moves between clusters
check_thresholds: {}  # overrides of the keys in conf/diagnostics/default.yaml
validation: null  # a fraction of the training samples, or [source file, target file]
start_from: null  # a model file or a run directory to fine-tune
trainer: {}  # arguments of Lightning's Trainer, such as trainer.gradient_clip_val=1.0
callbacks: {}  # Lightning callbacks, each with a _target_
ckpt_path: null  # a ModelCheckpoint file of this same fit to continue from; see also resume
steps_per_execution: null  # the optimiser steps that are fused into one batch of Lightning's loop
progress: true  # show progress bars
objective: energy_distance  # the metric, or list of metrics, that a sweeper optimises
sample_grids: 10  # for images, how often during training to plot the outputs of fixed inputs
plot_training_data: false  # true lets figures show training samples as well as held-out ones
own_codec: null  # the module:name of a custom image codec, or of a decoder for latents
cache: auto  # a directory for fitted codecs and encoded images; auto is ~/.cache/bridgematch
output: null  # the run directory; by default, a new one under runs/
overwrite: false
resume: null  # the directory of a stopped run
checkpoint_seconds: 60  # the time between periodic checkpoints
devices: 1  # the processes per node; under torchrun, this and nodes are detected
nodes: 1
