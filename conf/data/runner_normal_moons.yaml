defaults: [base/toys, _self_]
source: normal
target: runner_moons
rows: 10000
