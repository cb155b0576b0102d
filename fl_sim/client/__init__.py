"""Internal: runs a method for a client, and keeps that client's private state."""
