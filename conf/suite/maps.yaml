# The error against optimal maps that are known exactly.
name: maps
methods: [neural_ot]
dims: [2, 16, 64]
seeds: [41, 42, 43]
shared: null  # keywords of fit for every method, such as {steps:500}
