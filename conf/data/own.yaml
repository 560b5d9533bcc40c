# Any data that `fit` accepts, such as torch data sets, each built by a _target_.
kind: own
source: ???
target: null  # may be omitted if the source yields pairs
paired: false
holdout: 0.1
keep_wild_rows: null
features: null
condition: null
covariates: null
weights: null
growth: null
key: null
buffer: null  # samples of a data set in memory at once; by default 16,384, or 2^24 elements
workers: 0  # processes that read each data set
