"""Compiles Hugging Face causal language models into an exact speculative decoding engine."""

from importlib.metadata import version
from pathlib import Path

from autodeploy.base.errors import (
    AutodeployWarning,
    CheckpointError,
    InsufficientMemoryError,
    RankError,
    UnsupportedModelError,
)
from autodeploy.compat.engine_args import EngineArgs
from autodeploy.compat.vllm_modules import register_modules as _register_vllm_modules
from autodeploy.core.adapters import LoRARequest
from autodeploy.core.config import KvCacheConfig
from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.speculative import NGramDecodingConfig
from autodeploy.core.structured_outputs import StructuredOutputsParams
from autodeploy.factories.drafters.methods.custom import DraftHead, register_drafter
from autodeploy.factories.drafters.methods.dflash import DFlashDecodingConfig
from autodeploy.factories.drafters.methods.draft_model import DraftTargetDecodingConfig
from autodeploy.factories.drafters.methods.dspark import DSparkDecodingConfig
from autodeploy.factories.drafters.methods.eagle import Eagle3DecodingConfig, EagleDecodingConfig
from autodeploy.factories.drafters.methods.mtp.drafter import MTPDecodingConfig
from autodeploy.factories.drafters.methods.peagle import PEagleDecodingConfig
from autodeploy.llm import LLM
from autodeploy.text.prompts import TextPrompt, TokensPrompt

_register_vllm_modules()

__version__ = version("autodeploy")

CUSTOM_GENERATE = str(Path(__file__).with_name("transformers_asd"))
"""The folder to give transformers' `generate` as `custom_generate`, for approximate speculative decoding."""

__all__ = [
    "CUSTOM_GENERATE",
    "LLM",
    "AutodeployWarning",
    "CheckpointError",
    "CompletionOutput",
    "DFlashDecodingConfig",
    "DSparkDecodingConfig",
    "DraftHead",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "EngineArgs",
    "InsufficientMemoryError",
    "KvCacheConfig",
    "LoRARequest",
    "MTPDecodingConfig",
    "NGramDecodingConfig",
    "PEagleDecodingConfig",
    "RankError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnsupportedModelError",
    "register_drafter",
]
