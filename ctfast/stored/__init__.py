"""Saves and opens models, checkpoints and states."""
