# Marginal error and transport cost as functions of beta.
name: beta
tasks: [tutorial_normal_8gaussians, tutorial_moons_8gaussians, tutorial_normal_moons]
methods: [light_sbb]
betas: [0.3, 1, 3, 10, 100, .inf]
seeds: [31, 32, 33]
shared: null  # keywords of fit for every method, such as {steps:500}
w2_rows: 4000
published_settings: true  # use the published eps in place of the default
