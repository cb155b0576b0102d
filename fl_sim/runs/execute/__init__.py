"""Internal: starting, resuming and driving a run, round by round."""
