name: conditions
methods: [light_sbb]
seeds: [21, 22, 23, 24, 25]
tasks: [5 log-spaced doses, 5 clusters of doses, "2 clusters, linear", "6 clusters, a peak",
  unseen drugs, 10 classes, 100 classes, 1000 classes, 5000 classes]
