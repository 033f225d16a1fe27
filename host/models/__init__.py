"""The hooks into each kind of model, and the description of each model family."""
