# @package data
kind: toys
source: normal  # names from bridgematch.data.toys
target: normal
rows: 200000
test_rows: 200000  # independent samples for the metrics
extent: 8  # grid TV covers [-extent, extent]²
