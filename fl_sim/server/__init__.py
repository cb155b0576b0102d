"""Internal: a round as a function of the server's state, and the ways to reach clients."""
