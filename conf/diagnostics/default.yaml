# The thresholds of the checks that follow a fit. Override any of them with `check_thresholds`.
# Each check adds an allowance for sampling error, which shrinks with the number of samples.

# Every fit: the transported source against the target
convergence_sample_count: 1000
max_energy_distance: 0.01  # as a fraction of the mean distance between target samples
max_distance_in_ranges: 30  # beyond this many ranges of the target, the fit has diverged
max_paired_error: 0.4  # relative to random partners; predicting the target's mean gives 0.5

# Unpaired vectors, unless check=false
quality_sample_count: 1500
resolution: 0.1  # smaller differences, in standard deviations of a column, are ignored
tree_count: 30
max_auc: 0.6
max_ks_distance: 0.08
max_out_of_range_fraction: 0.08
max_negative_fraction: 0.03
max_noise_ratio: 10  # eps over a column's variance, above which the noise dominates that column
min_rank_correlation: 0.5  # between input and output, where the noise dominates most columns
