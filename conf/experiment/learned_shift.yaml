defaults: [base/exact, _self_]
name: learned_shift
title: "Figure 5: a constant shift of learned maps, with resampling"
models: [gaussian, velocity, direct]
algorithms: [resampling]
perturbations: [{name: shift}]
dims: [2]
iterations: 10
rows: 2000
figure: clouds
