# The peers' times of full fits on one thread, and the time of a reference loop on the same machine.
# Each run times that loop again, and scales the peers' times by the ratio.
name: speed
reference_seconds: 1.29
peer_seconds:
  otcfm: 800
  icfm: 36
methods: null  # names of jobs; by default, all
sizes: [[20000, 50], [200000, 50], [20000, 500]]  # rows and columns, for each feature
seeds: [31]
