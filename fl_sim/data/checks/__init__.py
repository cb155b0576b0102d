"""Internal: guesses at what is wrong with the data, or with how it was read."""
