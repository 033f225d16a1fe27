"""Locates a model's weights, and tracks when their values change."""
