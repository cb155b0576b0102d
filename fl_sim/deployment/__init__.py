"""Internal: the operator's side of a real federation: the kits, the server and its proxy."""
