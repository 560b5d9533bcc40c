device: auto
method:
  name: light_sbb
  family: mixture
  steps: 4
  batch_size: null
  lr: 0.1
  optimiser: null
  scheduler: null
  eps: null
  beta: 1.0
  loss: dual
  potential: lattice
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
  source: a.npy
  target: b.npy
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
steps_per_execution: null
objective: energy_distance
sample_grids: 10
own_codec: null
cache: auto
output: lattice
overwrite: false
resume: null
checkpoint_seconds: 60
devices: 1
nodes: 1
format: 2
data_fingerprint: 845eca4a53dfcac5738a720e4c274fc8fe1c6334e0767705d985bb51faa967a2
held_out_fingerprint: 061ed9478cd775c1c6ff8196f707f7f15216b682ff4cc44f5c8db8a7e848b26c
chosen:
- batch_size: 2048
