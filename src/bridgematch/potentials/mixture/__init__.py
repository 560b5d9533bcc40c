"""The Gaussian-mixture potential and its Bass map."""
