defaults: [base/toys, _self_]
source: normal
target: runner_8gaussians
rows: 10000
