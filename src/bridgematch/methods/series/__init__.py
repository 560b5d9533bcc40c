"""The family of time-series models."""
