# Conditioning, sampling, series and images, through Python and the command line, at two sizes.
name: scaling
methods: null  # names of features; by default, all
sizes: [[2000, 4], [20000, 4]]  # samples and dimensions; there is one image for every ten samples
seeds: [31]
