"""Internal: the plan of a run, the messages that carry it out, and their encodings."""
