# Conditional flow matching on independent pairs (Tong et al. 2024).
defaults: [base/neural, _self_]
name: icfm
smoothing: 0.0  # the standard deviation of noise added along the path, in the data's units
