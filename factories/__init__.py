"""Builds models on the meta device, and maps checkpoints onto them."""

from autodeploy.factories.heads.factory import EagleDrafterFactory

__all__ = ["EagleDrafterFactory"]
