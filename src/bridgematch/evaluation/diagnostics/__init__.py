"""Checks that run after a fit and warn when the result is poor."""
