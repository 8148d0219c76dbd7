"""Limits the rate of a server's chunks, so that streams leave the event loop time for new requests."""

import time

_SECONDS_PER_CHUNK = 1 / 5000  # A chunk costs about a third of that, however few tokens it holds.
_CHUNKS_IN_A_BURST = 256


class Pace:
    """A leaky bucket that all streams share. One that must wait sends more tokens in its chunk."""

    def __init__(self) -> None:
        self._latest_turn = 0.0

    def seconds_to_wait(self) -> float:
        """Takes the next turn. The result is negative if that has come already."""
        now = time.monotonic()
        self._latest_turn = max(self._latest_turn, now - _CHUNKS_IN_A_BURST * _SECONDS_PER_CHUNK) + _SECONDS_PER_CHUNK
        return self._latest_turn - now
