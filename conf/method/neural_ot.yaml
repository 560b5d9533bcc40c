# The optimal map, by the semi-dual with an amortised conjugate (Amos 2023).
# A null is chosen from the sample count n and the dimension d. The model file records the choice.
name: neural_ot
family: map
width: null  # about 16 √d, from 64 to 256
depth: 3
steps: null  # 10 √n, from 300 to 6000
batch_size: null  # 256, or 512 from n = 20000
lr: 0.04
momentum: 0.5  # With more, the potential changes faster than the inverse map can follow.
second_moment_decay: 0.95
weight_decay: null  # 15 (d/n)^0.75; it regularises toward the optimal map between Gaussians
average_window: 0.1  # the length of the weight average, as a fraction of the steps so far
conjugate_steps: 7  # ascent steps that evaluate the conjugate at each target sample
optimiser: null  # a custom optimiser with a _target_, which replaces SOAP
scheduler: null  # a custom learning-rate scheduler with a _target_
