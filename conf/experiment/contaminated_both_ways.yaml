defaults: [base/contamination, _self_]
name: contaminated_both_ways
title: "Figure 3: both directions contaminated at iterations 1 to 3"
algorithms: [resampling, no_resampling]
iterations: 10
perturbations:
  - name: contamination
    iterations: [1, 2, 3]
    forward: 0.2
    backward: 0.2
    forward_centre: [0, 8, -4]
    backward_centre: [1, 2, 3]
