# Regression on the pixels, with Muon. A method ignores the keys that it does not have. The nulls
# follow the device and time_budget. network=patch_unet and network=dit imply this preset.
name: pixels_fast
family: neural
codec: none
method:
  network: patch_unet
  steps: null
  precondition: null
  loss_whitening: 0.6
  eps: 1.0e-5  # A small network cannot remove noise, so its deviation is under one 8-bit level.
  antithetic: false  # With so little noise, distinct pairs are worth more.
  solver_steps: 6
iterative: {coupling: exact, iterations: 2, pairs: null, refresh: 800, last_lr_share: 0.4}
