"""Searches for each history's best plans."""
