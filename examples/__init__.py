"""Programs that the docs refer to, and that the tests run."""
