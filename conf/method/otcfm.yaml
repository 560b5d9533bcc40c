# Conditional flow matching on optimal transport pairs (Tong et al. 2024).
defaults: [base/neural, base/paired, _self_]
name: otcfm
coupling: exact
smoothing: 0.0  # the standard deviation of noise added along the path, in the data's units
