defaults: [base/contamination, _self_]
name: contaminated_often
title: "Figure 2: contaminated at iterations 1, 2, 4 and 8, with resampling"
algorithms: [resampling]
iterations: 9
perturbations: [{name: contamination, iterations: [1, 2, 4, 8]}]
