"""Invertible preprocessing between the data's units and the coordinates of a model."""
