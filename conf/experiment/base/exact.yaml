# @package experiment
# From N(0, I) to N(mu, I). Every combination of the lists is run.
models: [gaussian]  # gaussian, quantile, direct, velocity or dsbm
algorithms: [reflow, resampling, no_resampling]  # also reflow_forward
remedies: [none]  # none, bures, ot or mix
perturbations: []  # each may set its own mu
dims: [1]
mu: 5.0
iterations: 40
rows: 10000
figure: curves  # curves, densities, clouds or grid
