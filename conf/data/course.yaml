# A time course: one file with a column of times, or one file for each time.
defaults: [base/tables, _self_]
kind: course
file: null
column: null
files: null
times: null  # the time of each file; or, with one file, the times to use
labels: null  # the column that names the fates in fates.png; by default, clusters
