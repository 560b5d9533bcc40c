device: auto
method:
  name: light_sbb
  family: mixture
  steps: 6
  batch_size: null
  lr: 0.1
  optimiser: null
  scheduler: null
  eps: null
  beta: 100.0
  loss: dual
  potential: null
  components: null
  covariance: null
  backward: true
data:
  holdout: 0.1
  features: null
  condition: null
  covariates: null
  weights: null
  growth: null
  key: null
  header: null
  decimal: null
  keep_summaries: false
  paired: false
  keep_wild_rows: false
  kind: files
  source: a.csv
  target: b.csv
codec:
  name: auto
preset:
  name: none
perturbation:
  name: none
logger:
  name: csv
seed: 0
standardise: null
kinds: null
pca: null
unbalanced: false
sizes: null
one_model: null
check: true
validation: null
start_from: null
trainer: {}
callbacks: {}
steps_per_execution: 1
objective: energy_distance
sample_grids: 10
own_codec: null
cache: auto
output: table
overwrite: false
resume: null
checkpoint_seconds: 60
devices: 1
nodes: 1
format: 2
data_fingerprint: 0b38af50e9172ec38fd36453ee8ca623b5ebcc6db346d0813bf2542f558329cd
held_out_fingerprint: 01c6de15838c1ff54230726da2d82a54ae424edc76f6ea885c679949c78524ab
chosen:
- batch_size: 2048
  potential: mixture
  components: 1
  covariance: full
