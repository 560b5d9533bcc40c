# A convolutional network on a pretrained autoencoder's grid of latents.
name: latent_grid
family: neural
codec: diffusers
method: {network: local, width: 96, depth: 4, batch_size: 64, steps: 3000, lr: 0.003,
  weight_decay: 0.0, solver: midpoint, solver_steps: 8}
iterative: {iterations: 3, steps: 1000, pairs: 5000}
