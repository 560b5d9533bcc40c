# Simulation-free score and flow matching (Tong et al. 2024).
defaults: [base/neural, base/paired, _self_]
name: sf2m
path: brownian
coupling: entropic
loss: flow_and_score
eps: null  # reference variance per unit time, in the data's units squared
sampler: sde  # sde, or ode for the probability flow
