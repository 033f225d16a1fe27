"""The deployable module: key, guard, cache and fallback."""
