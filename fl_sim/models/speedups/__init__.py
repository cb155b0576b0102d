"""Internal: faster ways to the same results, which a method opts into."""
