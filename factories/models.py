"""Chooses the factory for a causal language model, by how it is stored."""

import os
from typing import Any

from autodeploy.factories import hub
from autodeploy.factories.causal_lm import CausalLMFactory


def open_model(
    model: str | os.PathLike[str], skip_loading_weights: bool = False, *, revision: str | None = None, **options: Any
) -> CausalLMFactory:
    """The options are `CausalLMFactory`'s."""
    trusted = bool(options.get("trust_remote_code"))
    location = hub.resolve(model, revision=revision, weights=not skip_loading_weights, code=trusted)
    resolved = hub.Resolved(str(model), location)
    if location.is_dir():
        return CausalLMFactory(resolved, skip_loading_weights, **options)
    from autodeploy.factories.gguf.factory import GgufFactory  # Other models are spared importing the library.

    return GgufFactory(resolved, skip_loading_weights, **options)
