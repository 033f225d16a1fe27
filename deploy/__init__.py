"""Runs a model's blocks through an engine: cache keys, guards, recordings and the fallback to eager."""
