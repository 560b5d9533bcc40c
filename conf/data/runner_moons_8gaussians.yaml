defaults: [base/toys, _self_]
source: runner_wide_moons
target: runner_wide_8gaussians
rows: 10000
extent: 20
