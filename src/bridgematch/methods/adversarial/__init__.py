"""Adversarial Schrödinger bridge matching: `asbm`."""
