"""How a table or a network learns from a batch."""
