"""The switch "Speed up every workflow": it adds a node after each loader of a prompt, which no other node notices."""
