"""Plan search: what is wanted, and the tree of plans that is searched for it."""
