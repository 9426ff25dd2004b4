"""Plays environments: vector environments, exploration, and the collector."""
