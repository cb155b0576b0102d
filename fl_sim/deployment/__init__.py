"""Internal: real sites: their kits, the server in front of Flower, and a site's own node."""
