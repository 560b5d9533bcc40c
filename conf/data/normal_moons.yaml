defaults: [base/toys, _self_]
source: normal
target: moons
