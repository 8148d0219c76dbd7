"""The server under load, and with agents as its clients."""
