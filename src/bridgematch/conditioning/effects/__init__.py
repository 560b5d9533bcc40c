"""Gaussian-process models of how conditions shift and scale each feature."""
