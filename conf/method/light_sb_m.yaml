# Light Schrödinger Bridge Matching (Gushchin et al. 2024).
defaults: [base/mixture, _self_]
name: light_sb_m
beta: .inf
loss: matching
steps: 1500
lr: 0.05
