"""Serves over HTTP, with the packages of the extra ctfast[serve]. See docs/serving.md."""
