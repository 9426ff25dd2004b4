"""What turns observations into actions: its spec, its inputs, and its stored forms."""
