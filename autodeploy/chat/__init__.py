"""Conversations into prompts, and answers into reasoning, content and tool calls; see docs/guide/tools.md."""
