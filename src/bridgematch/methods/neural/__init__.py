"""The neural family: flow matching and diffusion bridges."""
