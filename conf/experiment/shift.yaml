defaults: [base/exact, _self_]
name: shift
title: "Figure 4: a constant shift of exact Gaussian maps"
perturbations: [{name: shift}]
