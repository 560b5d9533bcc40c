"""Codecs: a bridge is fitted between encoded samples, and its outputs are decoded."""
