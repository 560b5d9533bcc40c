# The values that null settings of the image methods take. To override one, set the setting itself.

asbm:  # Sizes are for a compute ratio of 1. A time budget scales them.
  steps: 3000
  batch_size: 8
  discriminator_width: 48
  extractor_size: 64
  eps_variance_fraction: 0.05  # eps, as a fraction of the pixels' variance
  batches_of_pairs: 32  # pairs generated at a time, in batches
  refresh: 128  # so that each generated pair is used 4 times
  max_epochs_without_augmentation: 20

paired_patch_map:  # Without a discriminator, training is stable at a higher learning rate.
  patch: 24
  steps: 3500
  lr: 0.004
