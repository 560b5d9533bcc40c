# @package method
# The coupling solves `blocks` problems of `block` samples each. For minibatch OT as published, set
# block to the batch size, blocks=1 and refresh=1.
block: null  # 1024; for the exact coupling in up to 6 dimensions, 256
blocks: null  # enough for 48 × 1024 pairs, and at least 48
refresh: null  # steps between new couplings; by default, the samples are coupled once
cost: null  # a _target_ from (n, ...) and (m, ...) to costs (n, m); by default |x − y|²/2
