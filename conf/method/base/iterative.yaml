# @package method
schedule: forward  # forward, two_chains, imf, ipf or online
iterations: 3  # passes through the schedule; each phase takes `steps` steps
guard: true  # monitor the generated marginals, and return the last iterate that had not degraded
guard_tolerance: 0.1  # the error, as a fraction of the standard deviation, that is never reported
