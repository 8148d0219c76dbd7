"""What passes share: their context, and helpers that read and edit a graph."""
