"""Tracks and times what each run did, and words it for the user."""
