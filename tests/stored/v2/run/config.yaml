device: cpu
method:
  name: dsbm_imf
  family: neural
  steps: 60
  batch_size: 512
  lr: 0.01
  optimiser: null
  scheduler: null
  precision: '32'
  eps: null
  schedule: imf
  iterations: 2
  pairs: 100
  resample: true
  anchor: none
  mix: 0.0
  last_lr_share: 0.2
  guard: true
  guard_tolerance: 0.1
  path: brownian
  coupling: independent
  loss: drift
  network: mlp
  patch: null
  width: 8
  depth: 3
  weight_decay: null
  clip: null
  ema: 0.99
  compile: false
  solver: heun
  solver_steps: 32
  generation: sde
data:
  holdout: 0
  features: null
  condition: null
  key: null
  header: null
  decimal: null
  keep_summaries: false
  paired: false
  keep_wild_rows: false
  kind: files
  source: rows.npy
  target: rows.npy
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
validation: null
start_from: null
trainer: {}
callbacks: {}
steps_per_execution: null
objective: energy_distance
own_codec: null
cache: auto
output: run
overwrite: false
resume: null
checkpoint_seconds: 60
devices: 1
nodes: 1
format: 2
data_fingerprint: 54113e4a9bb4bbac0b6f97f73e9f6eb2d4ea9e4f497532940eb4828d11fb7764
held_out_fingerprint: 3e1a9bec26913484d51ada9e278b3e402c5a4b5585fb2e3cdf0c92c05c69dd2b
chosen:
- weight_decay: 0.02
