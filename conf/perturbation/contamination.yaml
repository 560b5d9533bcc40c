# The fraction of the target samples that are replaced before each phase.
name: contamination
forward: 0.1
backward: null
iterations: null  # a list, or null for all
forward_centre: null  # replace by N(centre, I); by default, by samples of the other marginal
backward_centre: null
