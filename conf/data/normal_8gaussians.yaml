defaults: [base/toys, _self_]
source: normal
target: 8gaussians
