defaults:
  - command
  - _self_

model: ???  # a run directory or a model file
input: ???  # an .h5ad file
output: ???
overwrite: false
labels: null  # the obs column that names the fates; without it, none are added
ends: null  # a file of the last time's labelled cells, if the input lacks them
seed: null  # by default, the draws differ on each call
start: null  # the time of every cell; by default, each one's own
condition: null  # the class of every cell; by default, each one's own
covariates: null  # the covariates of every cell; by default, each one's own
network: null  # a custom network, with a _target_, as in training
key: null  # the layer or obsm entry; by default, the model's
