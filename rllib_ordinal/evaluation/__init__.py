"""Fresh greedy episodes, and the choices that are made from them."""
