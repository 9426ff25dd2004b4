"""Tables, networks and what they make of observations."""
