# A generated statistic is a miss if its error exceeds a tolerance plus an allowance for noise.
max_correlation_error: 0.02  # of the autocorrelations, the leverage and the dependence
max_relative_error: 0.05  # of the standard deviation, the expected shortfall and the tail quantile
standard_errors: 3  # the allowance
