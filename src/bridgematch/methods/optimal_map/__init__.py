"""The optimal map for the squared Euclidean cost."""
