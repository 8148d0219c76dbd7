"""The modules that vLLM's scripts import from, under this package's name."""

import gc
import sys
from types import ModuleType
from typing import Any

from autodeploy.base.device import release_memory
from autodeploy.compat.datasets import add_dataset_parser, get_samples
from autodeploy.compat.engine_args import EngineArgs, FlexibleArgumentParser
from autodeploy.core.adapters import LoRARequest
from autodeploy.core.metrics import Counter, Gauge, Histogram, Metric, Vector
from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.structured_outputs import StructuredOutputsParams
from autodeploy.text.prompts import TextPrompt, TokensPrompt


def cleanup_dist_env_and_memory() -> None:
    """Frees the engines that nothing refers to any more."""
    gc.collect()
    release_memory()


MODULES: dict[str, list[Any]] = {
    "benchmarks.datasets": [add_dataset_parser, get_samples],
    "distributed": [cleanup_dist_env_and_memory],
    "engine.arg_utils": [EngineArgs],
    "inputs": [TextPrompt, TokensPrompt],
    "lora.request": [LoRARequest],
    "outputs": [CompletionOutput, RequestOutput],
    "sampling_params": [SamplingParams, StructuredOutputsParams],
    "utils": [FlexibleArgumentParser],
    "utils.argparse_utils": [FlexibleArgumentParser],
    "v1.metrics.reader": [Counter, Gauge, Histogram, Metric, Vector],
}


def _module(name: str) -> ModuleType:
    """Makes it, and the packages above it, unless they exist."""
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        module = sys.modules[name] = ModuleType(name, "One of vLLM's import paths; see docs/guide/migrating.md.")
        module.__path__ = []
        setattr(_module(parent), child, module)
    return sys.modules[name]


def register_modules() -> None:
    for path, members in MODULES.items():
        vars(_module(f"autodeploy.{path}")).update({member.__name__: member for member in members})
