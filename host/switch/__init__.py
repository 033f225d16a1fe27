"""The switch "Speed up every workflow". It speeds up each model where it is called, and changes no node's inputs."""
