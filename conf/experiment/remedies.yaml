defaults: [base/exact, _self_]
name: remedies
title: "Remedies, with exact 1-D maps and resampling"
models: [quantile]
algorithms: [resampling]
remedies: [none, bures, ot, mix]
perturbations: [{name: shift}, {name: scale, mu: 0}, {name: noise, mu: 0}, {name: contamination}]
figure: grid
