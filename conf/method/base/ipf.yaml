# @package method
# Iterative proportional fitting. With a smaller eps, it takes more and shorter iterations.
schedule: ipf
iterations: null
steps: null
pairs: null
precondition: false
