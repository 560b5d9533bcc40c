# Added to every coordinate of the generated samples, in the data's units.
name: shift
forward: -0.3
backward: 0.3
iterations: null  # a list, or null for all
