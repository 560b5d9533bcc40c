# Coupling error against bridges that are known exactly.
name: truth
methods: [light_sb, light_sbb]
targets: [gaussian, mixture, turned_mixture]  # Only the mixture's axes are the data's columns.
dims: [2, 16, 64, 128]
noise_levels: [0.1, 1, 10]
beta: 10  # of the true bridge, for methods that take a finite one
rows: 50000
starts: 100  # points x at which the two laws are compared
seeds: [31]
shared: null  # keywords of fit for every method, such as {steps:500}
