"""A block's weights: their addresses, each layer's mode, and the copies derived from them."""
