# DSBM started from the reference process (Shi et al. 2023).
defaults: [base/neural, base/regenerated, base/ipf, _self_]
name: dsbm_ipf
path: brownian
loss: drift
eps: null  # reference variance per unit time, in the data's units squared
