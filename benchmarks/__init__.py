"""Run these from the repository root, as `python -m benchmarks.NAME`; see docs/performance.md."""
