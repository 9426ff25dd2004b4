"""The column store, its priorities, and the steps that are replayed from it."""
