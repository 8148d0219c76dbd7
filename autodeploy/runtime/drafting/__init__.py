"""Chooses what to draft and what to verify. Nothing here can change the output of a request under the exact rule."""
