# @package data
holdout: 0.1  # the fraction of rows that is held out for the metrics; at most 10,000 rows
features: null  # the feature columns; by default, every column of measurements
condition: null  # one or more class columns; rows are transported within their class
covariates: null  # numeric columns that the transport depends on, such as a dose; with data=files, also .npy files
weights: null  # the column of sample weights, or one for each file, as in [w,null]
growth: null  # the column of known log-growth per unit time
key: null  # the array of an .npz file, or the layer or obsm entry of an .h5ad file
header: null  # true or false, if the first row of a text file is ambiguous
decimal: null  # point or comma, if the decimal mark of a text file is ambiguous
keep_summaries: null  # a row that may be a summary or a sample is an error; true uses it, false drops it
paired: false  # whether row i of the source is paired with row i of the target
keep_wild_rows: null  # an outlier that would dominate the fit is an error; true trains on it, false drops it
