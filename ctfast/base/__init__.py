"""Holds what every room shares: errors, limits, whole-file writes and the hash."""

__version__ = "0.3.0"
