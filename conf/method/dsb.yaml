# Diffusion Schrödinger Bridge, by mean matching (De Bortoli et al. 2021).
defaults: [base/neural, base/regenerated, base/ipf, _self_]
name: dsb
path: brownian
loss: reversal
eps: null  # reference variance per unit time, in the data's units squared
