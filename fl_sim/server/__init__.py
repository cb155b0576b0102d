"""Internal: the server's side of a round, and the transports that reach the clients."""
