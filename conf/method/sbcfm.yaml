# The probability flow of the Schrödinger bridge (Tong et al. 2024).
defaults: [base/neural, base/paired, _self_]
name: sbcfm
path: brownian
coupling: entropic
eps: null  # reference variance per unit time, in the data's units squared
