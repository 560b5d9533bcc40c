# @package data
# Precomputed latents with an attribute for each, as in the ALAE encoding of FFHQ.
kind: latents
folder: ???
latents: latents.npy
attribute: age.npy  # -1 is unknown, and falls in no range
train_rows: 60000  # The rest are held out.
target_range: [0, 18]
only: null  # keep only the rows with this value in `only_file`, such as female
only_file: gender.npy
keep_wild_rows: null
