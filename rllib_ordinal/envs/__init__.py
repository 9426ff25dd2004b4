"""Wrappers, and example environments."""
