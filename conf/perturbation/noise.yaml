# The variance of noise added to the generated samples, in the data's units squared.
name: noise
forward: 0.2
backward: 0.05
iterations: null  # a list, or null for all
