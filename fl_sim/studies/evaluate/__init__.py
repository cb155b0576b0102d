"""Internal: `fl-sim evaluate`, which scores exported models on labelled data."""
