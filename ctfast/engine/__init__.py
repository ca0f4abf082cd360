"""Takes arrays and gives arrays: the network, its backends, the methods, training and rollout."""
