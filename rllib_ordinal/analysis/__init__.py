"""The exact solver, confidence bounds and plots."""
