"""Graph breaks: calling untrusted code from a block exactly once."""
