"""Serves predictions under tight latency: from a state in this process, or over HTTP."""
