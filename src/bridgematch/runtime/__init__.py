"""Utilities for torch: devices, random generators, precision and state dicts."""
