defaults: [base/contamination, _self_]
name: contaminated_once
title: "Figure 1: one contaminated fit, with resampling"
algorithms: [resampling]
iterations: 5
perturbations: [{name: contamination, iterations: [1]}]
