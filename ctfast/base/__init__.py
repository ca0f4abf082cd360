"""What every layer shares: errors, limits, whole-file writes and the hash."""

__version__ = "0.1.0"
