"""Engines take a recorded graph and return a callable."""
