"""The engine in a process of its own, so that it shares no GIL with the server."""
