"""Run these from the repository root, as `python -m benchmarks.NAME`; see docs/reference/performance.md."""
