# Online DSBM (De Bortoli et al. 2024). The first iteration is the pretraining.
defaults: [base/neural, base/regenerated, _self_]
name: alpha_dsbm
path: brownian
loss: drift
schedule: online
eps: null  # reference variance per unit time, in the data's units squared
iterations: 5
steps: 1500
precondition: false
pairs: 4096
refresh: 100  # steps between simulations; 1, with pairs at the batch size, is as published
block: null  # with coupling=exact or entropic, the first phase trains on optimal transport pairs
blocks: null
cost: null  # the cost of that coupling, as for otcfm
