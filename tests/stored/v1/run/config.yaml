device: cpu
method:
  family: neural
  path: brownian
  coupling: independent
  loss: drift
  network: mlp
  patch: null
  width: 8
  depth: 3
  steps: 60
  batch_size: 512
  lr: 0.01
  weight_decay: null
  clip: null
  ema: 0.99
  precision: '32'
  compile: false
  solver: heun
  solver_steps: 32
  schedule: imf
  iterations: 2
  guard: true
  guard_tolerance: 0.1
  pairs: 100
  resample: true
  anchor: none
  mix: 0.0
  last_lr_share: 0.2
  name: dsbm_imf
  eps: null
  generation: sde
data:
  holdout: 0
  features: null
  condition: null
  key: null
  header: null
  decimal: null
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
standardise: false
pca: null
own_codec: null
cache: auto
output: run
overwrite: false
resume: null
checkpoint_seconds: 60.0
devices: 1
nodes: 1
data_fingerprint: 54113e4a9bb4bbac0b6f97f73e9f6eb2d4ea9e4f497532940eb4828d11fb7764
