"""The batch, and the places where steps wait to be learned from."""
