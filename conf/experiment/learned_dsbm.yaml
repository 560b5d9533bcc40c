defaults: [base/learned, _self_]
name: learned_dsbm
title: "Which failures persist in learned DSBM"
remedies: [none, bures, ot, mix]
perturbations: [{name: none}, {name: shift}, {name: scale, mu: 0}, {name: noise, mu: 0}, {name: contamination}]
dims: [2, 50]
noise_levels: [0, 0.25, 1]
iterations: 10
rows: 8000
method: {steps: 200, width: 64, precondition: false, solver: heun, solver_steps: 10}
