"""Fits new weights to a model that an engine has loaded, without the files that it was loaded from."""
