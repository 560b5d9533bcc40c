defaults: [base/learned, _self_]
name: anchored_dsbm
title: "Learned DSBM in 2-D, with and without an anchor"
remedies: [none, bures]
perturbations: [{name: shift}, {name: scale, mu: 0}, {name: noise, mu: 0}]
dims: [2]
rows: 20000
