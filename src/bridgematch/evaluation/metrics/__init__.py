"""Metrics that compare generated samples with real ones."""
