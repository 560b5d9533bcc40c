defaults: [base/contamination, _self_]
name: contaminated_often_no_resampling
title: "Figure 8: contaminated at iterations 1, 2, 4 and 8, without resampling"
algorithms: [no_resampling]
iterations: 9
perturbations: [{name: contamination, iterations: [1, 2, 4, 8]}]
