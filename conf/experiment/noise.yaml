defaults: [base/exact, _self_]
name: noise
title: "Figure 6: noise added to exact Gaussian maps"
mu: 0.0
perturbations:
  - {name: noise, forward: 0.1, backward: 0.1}
  - {name: noise, forward: 0.2, backward: 0.05}
