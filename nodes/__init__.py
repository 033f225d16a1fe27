"""Node schemas, with a few lines of wiring each."""
