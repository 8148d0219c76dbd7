"""The entry point that transformers loads for `custom_generate=autodeploy.CUSTOM_GENERATE`."""

from autodeploy.transformers_asd.assisted import generate

__all__ = ["generate"]
