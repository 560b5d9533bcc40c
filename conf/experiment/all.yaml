# The paper's eight figures, each in a subdirectory.
name: all
experiments:
  - contaminated_once
  - contaminated_often
  - contaminated_both_ways
  - shift
  - learned_shift
  - noise
  - contaminated_once_no_resampling
  - contaminated_often_no_resampling
