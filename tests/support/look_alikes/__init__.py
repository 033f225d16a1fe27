"""Code of our own with the names and habits of other packs, for converters that find their patches by name."""
