"""The routes by which a trainer changes a running server; see docs/guide/trainers.md."""
