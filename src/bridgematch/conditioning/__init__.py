"""Classes and covariates: their encoding, and their effect on a bridge."""
