# Two isotropic Gaussians.
kind: gaussians
dim: 50
source_mean: -0.1
source_std: 1.0
target_mean: 0.1
target_std: 1.0
rows: 10000
test_rows: 10000
