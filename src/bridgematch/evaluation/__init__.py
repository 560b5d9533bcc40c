"""Scores, figures, and the check that a fit has arrived."""
