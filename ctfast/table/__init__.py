"""From tables to arrays and back. pandas goes no further than this package."""
