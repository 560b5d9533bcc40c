name: populations
methods: [light_sbb]
seeds: [11, 12, 13]
tasks: [gene circuit, "gene circuit, balanced", "label, 20-D, 8 apart", "label, 2-D, 6 apart",
  "label, 2-D, 4 apart", "100,000 cells"]
