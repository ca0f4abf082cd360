"""Turns a user's table into the engine's arrays, and the engine's answers into a table."""
