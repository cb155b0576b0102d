"""Internal: what is done to an upload before it leaves its client."""
