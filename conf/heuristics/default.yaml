# The tuned values behind a fit's automatic choices. To change one, pass heuristics.KEY=VALUE to
# `train`, or heuristics={"KEY": VALUE} to `fit`.

# The default eps
eps_variance_fraction: 0.25  # as a fraction of the data's variance per coordinate
high_dim_eps_factor: 2.0  # for a mixture, since less noise leaves gaps between its components' maps
codec_eps_divisor: 3.0  # with an image codec, which decodes latent noise as artefacts
quantile_eps: 0.15  # between a table's normal scores
min_cluster_separation: 30.0  # the least D²/ε; clusters D apart exchange about exp(−D²/2ε) of their mass
max_low_dim: 6  # Data with more dimensions counts as high-dimensional.

# Tables
table_std_ratio: 80.0  # An array is a table if its columns' standard deviations differ by this factor.
max_column_weight: 2.5  # of a binary column; at 1, noise alone would flip it in one row of eight
max_cluster_count: 24  # that the quantile transform keeps apart, unless the method has `components`
high_dim_cluster_distance: 8.0  # k-means finds a gap among many columns only if its variance is large.

# A noise source
min_noise_sample_count: 20000  # of the fixed sample that initialises and monitors the fit

# device=auto keeps a fit within all three limits on the CPU, where it avoids kernel launch overhead.
max_cpu_dim: 128
max_cpu_width: 256
max_cpu_batch_size: 4096
