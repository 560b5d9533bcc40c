"""Potentials that define a bridge or a map: mixtures, lattices and convex networks."""
