"""The paged KV cache: who holds which page, and which prefixes can be reused."""
