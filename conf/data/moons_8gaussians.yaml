defaults: [base/toys, _self_]
source: moons
target: 8gaussians
