defaults: [base/exact, _self_]
name: scale
title: "Proposition 2: exact Gaussian maps with scaled variance"
perturbations:
  - {name: scale, forward: 1.1, backward: 1.1}
  - {name: scale, forward: 0.9, backward: 0.9}
  - {name: scale, forward: 1.2, backward: 1.1}
