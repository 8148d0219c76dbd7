"""The host's part of speculative decoding: which drafts a step verifies, and what the drafter does in it."""
