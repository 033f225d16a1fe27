"""Runs recorded graphs as `flow.nn.Graph`s."""
