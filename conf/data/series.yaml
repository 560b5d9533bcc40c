# Time series: an array (paths, length, channels), or a long table with one row for each time.
kind: series
file: ???
time: null  # the column that orders the rows; by default, the first column of dates
path: null  # the column that identifies each row's series, if the table holds several
features: null  # the channels; by default, every column of measurements
holdout: 0.1  # the fraction that is kept out of training: the last paths, or the last steps
encoder: null  # with another method as the step, overrides of method=series, such as {window:64}
key: null  # the array of an .npz file
header: null  # whether a text file has a header, if that is ambiguous
decimal: null  # point or comma, if the decimal separator is ambiguous
keep_summaries: null  # a possible total or mean row is an error; true keeps it, and false drops it
