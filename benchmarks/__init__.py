"""Run these from the repository root, as `python -m benchmarks.GROUP.NAME`; see docs/reference/performance.md."""
