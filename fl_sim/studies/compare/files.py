"""The names in a comparison's folder."""

CANDIDATES = "candidates"
NUMBERS = "comparison.json"
WINNER = "winner.toml"
FEDERATED = "federated.toml"
"""The best federated candidate's settings, if the winner trains alone."""
