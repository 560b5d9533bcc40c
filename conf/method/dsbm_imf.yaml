# DSBM by iterative Markovian fitting (Shi et al. 2023).
defaults: [base/neural, base/regenerated, _self_]
name: dsbm_imf
path: brownian
loss: drift
schedule: imf
eps: null  # reference variance per unit time, in the data's units squared
generation: sde  # or ode: no noise, straight paths, and each direction's own ODE
iterations: 6
block: null  # with coupling=exact or entropic, the first phase trains on optimal transport pairs
blocks: null
cost: null  # the cost of that coupling, as for otcfm
