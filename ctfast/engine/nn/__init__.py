"""Says what a network is: its sizes, weight layout, inputs, heads and losses."""
