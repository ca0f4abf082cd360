"""The HTTP server, which needs the extra ctfast[serve]. docs/serving.md describes it."""
