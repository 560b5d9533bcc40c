# Rectified flow, retrained on the pairs that it generates (Liu et al. 2023).
defaults: [base/neural, base/regenerated, _self_]
name: reflow
smoothing: 0.0  # the standard deviation of noise added along the path, in the data's units
steps: 4000
precondition: false
