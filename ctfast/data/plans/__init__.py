"""Reads what is asked of a model: plans, their rules, and the origins that they start from."""
