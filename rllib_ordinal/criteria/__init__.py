"""What "better" means: one class each."""
