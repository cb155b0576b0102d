"""Internal: networks, their weights, and the parts that methods add to them."""
