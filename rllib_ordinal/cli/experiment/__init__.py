"""Reads experiment files, translates older spellings, and checks them before Ray starts."""
