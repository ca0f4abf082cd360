"""Puts a table's rows on the time grid, and learns from them how its columns are encoded."""
