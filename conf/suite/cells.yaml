name: cells
methods: [light_sb, light_sbb]
seeds: [11, 12, 13, 14, 15]
shared: null  # keywords of fit for every method, such as {steps:500}
