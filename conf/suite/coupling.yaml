# The coupling at small beta, against the grid solver.
name: coupling
tasks: [two_bumps, three_blocks, exponential, lognormal, student, product]
methods: [light_sbb]
betas: [0.3, 1, 3]
seeds: [31]
rows: 100000
