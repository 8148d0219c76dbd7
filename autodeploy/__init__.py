"""Compiles Hugging Face causal language models into an exact speculative decoding engine."""

from importlib.metadata import version

from autodeploy.core.config import KvCacheConfig
from autodeploy.core.errors import AutodeployWarning, CheckpointError, InsufficientMemoryError, UnsupportedModelError
from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.speculative import (
    DFlashDecodingConfig,
    DraftTargetDecodingConfig,
    Eagle3DecodingConfig,
    EagleDecodingConfig,
)
from autodeploy.llm import LLM

__version__ = version("autodeploy")

__all__ = [
    "LLM",
    "AutodeployWarning",
    "CheckpointError",
    "CompletionOutput",
    "DFlashDecodingConfig",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "InsufficientMemoryError",
    "KvCacheConfig",
    "RequestOutput",
    "SamplingParams",
    "UnsupportedModelError",
]
