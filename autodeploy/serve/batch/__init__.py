"""Answers OpenAI's batch files through the server's routes; see docs/guide/batch.md."""
