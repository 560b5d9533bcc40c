# Published Light SBB settings for face latents, which use beta = 10 for men.
name: faces
family: mixture
method: {components: 10, eps: 0.1, beta: 5.0}
