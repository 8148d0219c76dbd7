"""Shows what compiling does to a model."""
