"""Where a model's weights are, and when their values change."""
