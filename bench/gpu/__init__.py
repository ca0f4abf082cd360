"""The GPU benchmarks. `scripts/gpu` builds, tests and then runs them."""
