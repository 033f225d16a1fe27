"""How each kind of model is hooked, and the record of each model family."""
