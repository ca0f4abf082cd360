"""G-computation: the joint distribution of a step, its training, and sampling from it."""
