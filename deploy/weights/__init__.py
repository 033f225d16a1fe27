"""Where a block's weights are, how each layer is run, and the copies derived from weights."""
