"""Figures of a fitted bridge."""
