"""Runs a checked experiment's trials on Tune, resumes them, and reports the best."""
