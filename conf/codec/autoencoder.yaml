# A convolutional autoencoder, trained on the training images. A null is chosen from their size.
name: autoencoder
latents: null
width: null
steps: null
batch_size: null
lr: 0.003
rate_weight: 0.0003  # weight of a latent's information in nats; more gives a smoother decoder
distance_weight: 1.0  # weight of the mismatch between latent distances and pixel distances
finish_steps: null  # of the refinement network that sharpens outputs; by default steps / 2; 0 for none
finish_batch_size: 8
finish_lr: 0.002
