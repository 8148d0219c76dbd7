"""Prompts and files of them on their way to token ids, and what token ids spell."""
