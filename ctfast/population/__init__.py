"""Answers about many units together."""
