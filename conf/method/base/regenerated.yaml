# @package method
# For methods that train on pairs that they generate.
defaults: [iterative, _self_]
pairs: null  # generated in each phase, on each rank: 20000, or at most 2 GB for each side
distilled_pairs: false  # generate them in `calls` network calls, with a sampler distilled each time
resample: true  # generate from real samples, and not from the previous phase's outputs
anchor: none  # none, bures or ot: project generated endpoints onto the true marginal
mix: 0.0  # the fraction of generated pairs that independent pairs of real samples replace
last_lr_share: 0.2  # the last phase's peak learning rate, as a fraction of lr
