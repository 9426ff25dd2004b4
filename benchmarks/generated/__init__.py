"""Seeded small problems with exact answers, on which default settings are judged."""
