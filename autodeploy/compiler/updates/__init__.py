"""Changes the weights of an engine that has been built, and gives its memory back for a while."""
