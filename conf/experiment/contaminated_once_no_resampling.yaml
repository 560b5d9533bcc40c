defaults: [base/contamination, _self_]
name: contaminated_once_no_resampling
title: "Figure 7: one contaminated fit, without resampling"
algorithms: [no_resampling]
iterations: 5
perturbations: [{name: contamination, iterations: [1]}]
