"""Acting, sampling, learning and evaluating, without Ray."""
