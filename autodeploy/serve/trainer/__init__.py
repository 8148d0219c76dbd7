"""The routes by which a trainer changes a running server; see docs/reference/trainers.md."""
