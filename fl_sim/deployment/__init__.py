"""Internal: the operator's side of real sites, which is the kits, the server and its proxy."""
