# Flow matching from standard normal noise (Lipman et al. 2023).
defaults: [base/neural, _self_]
name: fm
path: gaussian_source
smoothing: 0.0  # the standard deviation of noise added along the path, in the data's units
