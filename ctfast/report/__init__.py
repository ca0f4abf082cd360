"""The diagnosis of a model, and its pictures and page."""
