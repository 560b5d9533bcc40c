"""The experiments of "Diffusion Schrödinger Bridge Matching: When Resampling Fails"."""
