"""Benchmarks on the real servers. docs/performance.md explains them and holds their figures."""
