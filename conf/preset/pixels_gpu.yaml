# A U-Net on the pixels, in bf16, channels-last and compiled. The nulls follow the images' size, so
# that a step has at most a million pixels: 128 images of 64 × 64, or 16 of 256 × 256.
name: pixels_gpu
family: neural
codec: none
method: {network: unet, width: 64, depth: 4, batch_size: null, steps: 30000, lr: 0.0005, clip: 1.0,
  weight_decay: 0.0, ema: 0.999, precision: bf16, compile: true, eps: 0.05, solver: euler,
  solver_steps: 40, block: 1024, blocks: 64}
iterative: {iterations: 5, steps: 8000, pairs: null, refresh: 1000, last_lr_share: 0.3}
