# A change of style: a small convolutional network, trained on patches and applied to whole images.
name: patches
family: neural
codec: none
method: {network: local, patch: 10, width: 32, depth: 3, batch_size: 64, steps: 4000, lr: 0.005,
  weight_decay: 0.0, solver: euler, solver_steps: 10}
iterative: {iterations: 3, steps: 1000, pairs: 10000}
