defaults:
  - batch
  - suite: 2d
  - logger: csv
  - _self_

methods: null  # built-in methods, or files in method/ under --config-dir; by default, the suite's
seeds: null  # by default, the suite's
cells: null  # the directory with day2.npy, day3.npy, day4.npy and day7.npy
courses: null  # the directory with emt.csv and simulation_gene.csv
images: null  # the directory with the .npz image sets
maps: null  # the directory with w2_2.npz, w2_16.npz and w2_64.npz
