"""The stages of a fit, from snapshots to a bridge."""
