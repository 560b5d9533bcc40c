# A small U-Net on the pixels. A method ignores the keys that it does not have.
name: pixels_cpu
family: neural
codec: none
method: {network: unet, width: 16, depth: 3, batch_size: 32, steps: 4000, lr: 0.003, clip: 1.0,
  weight_decay: 0.0, eps: 0.05, solver: euler, solver_steps: 24, block: 256, blocks: 64}
iterative: {iterations: 2, steps: 1500, pairs: 1000, refresh: 500, last_lr_share: 0.4}
