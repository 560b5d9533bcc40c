# Multiplies the variance of the generated samples, about the origin.
name: scale
forward: 1.2
backward: 1.1
iterations: null  # a list, or null for all
