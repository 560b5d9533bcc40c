# Tables, cells and shapes in many dimensions, with default settings.
name: real
methods: [light_sbb]
tasks: [cells_2_to_4, cells_3_to_7, curve, breast_cancer_moved, breast_cancer, wine, diabetes,
  log_normal, counts, few_rows, turned_16, turned_64, turned_128, map, map_eps_0.08, map_eps_0.02]
shared: null  # settings for every fit, in place of the defaults
seeds: [51, 52, 53]
