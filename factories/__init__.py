"""Builds models on the meta device, and maps checkpoints onto them."""

from autodeploy.factories.checkpoint.load_report import LoadReport
from autodeploy.factories.drafters.heads.standalone import EagleDrafterFactory

__all__ = ["EagleDrafterFactory", "LoadReport"]
