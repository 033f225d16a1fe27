"""The switch "Speed up every workflow". It accelerates each model at its call site, and changes no node's inputs."""
