"""Benchmarks. Each checks that results equal the reference's before it times anything."""
