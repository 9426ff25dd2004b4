"""The training loop, and what feeds a learner its batches."""
