"""Builds models on the meta device, and maps checkpoints onto them."""

from autodeploy.factories.heads.standalone import EagleDrafterFactory
from autodeploy.factories.load_report import LoadReport

__all__ = ["EagleDrafterFactory", "LoadReport"]
