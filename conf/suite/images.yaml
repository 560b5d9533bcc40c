# Translation between classes. `methods` chooses among the runs.
name: images
seeds: [11]
runs:
  mnist_2_3:
    data: &mnist {source: mnist_t10k.npz, target: mnist_t10k.npz, source_label: 2, target_label: 3,
      holdout: 0.2}
  sneaker_boot:
    data: &fashion {source: fashion_mnist_t10k.npz, target: fashion_mnist_t10k.npz,
      source_label: 7, target_label: 9, holdout: 0.2}
  noise_3:
    data: {<<: *mnist, source: noise}
  mnist_4_7:
    data: {<<: *mnist, source_label: 4, target_label: 7}
  trouser_dress:
    data: {<<: *fashion, source_label: 1, target_label: 3}
  mnist_2_3_pixels:
    data: *mnist
    method: dsbm_imf
    preset: pixels_cpu
    codec: none
