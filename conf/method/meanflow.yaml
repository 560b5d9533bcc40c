# MeanFlow (Geng et al. 2025): the mean velocity over an interval, which samples in one call.
defaults: [base/neural, _self_]
name: meanflow
loss: mean_flow
solver: euler  # steps along the mean velocity; any other solver follows the instantaneous one
solver_steps: 1
