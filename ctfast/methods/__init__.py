"""The ways to learn and answer a plan."""
