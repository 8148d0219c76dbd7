"""Chooses the factory for a causal language model, by how it is stored."""

import os
from typing import Any

import torch

from autodeploy.base.disk_cache import deferred_writes
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.lora.adapter import Adapter, is_adapter
from autodeploy.factories.checkpoint.weight_files import has_weights
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.in_memory import InMemoryFactory

Name = str | os.PathLike[str]


def _open_in_memory(model: torch.nn.Module, max_seq_len: int | None = None, **options: Any) -> CausalLMFactory:
    adapter = options.pop("adapter")
    options.pop("trust_remote_code", None)  # Its code has run already.
    if given := [name for name, value in options.items() if value]:
        raise ValueError(f"{given[0]} applies to a model that is loaded from files, not to one in memory")
    return InMemoryFactory(model, max_seq_len=max_seq_len, adapter=adapter)


def _base_of(adapter: Adapter, *, weights: bool, code: bool) -> hub.Resolved:
    name = adapter.config.fields.get("base_model_name_or_path")
    advice = f"Give the base as the model, with adapter={adapter.name!r}"
    if not isinstance(name, str) or not name:
        raise ValueError(f"The adapter {adapter.name} does not name its base model. {advice}")
    try:
        location = hub.resolve(name, revision=adapter.config.fields.get("revision"), weights=weights, code=code)
    except OSError as error:
        raise OSError(f"The adapter {adapter.name} needs its base model, and {error}. {advice}") from error
    return hub.Resolved(name, location)


@deferred_writes()
def open_model(
    model: Name | torch.nn.Module,
    skip_loading_weights: bool = False,
    *,
    revision: str | None = None,
    adapter: Name | None = None,
    **options: Any,
) -> CausalLMFactory:
    """`model` may be an adapter's folder, with or without its base's weights. The options are `CausalLMFactory`'s."""
    trusted = bool(options.get("trust_remote_code"))
    lora = None
    if adapter is not None:
        lora = Adapter(hub.resolve(adapter, revision=None, weights=False, code=trusted), str(adapter))
    if isinstance(model, torch.nn.Module):
        return _open_in_memory(
            model, skip_loading_weights=skip_loading_weights, revision=revision, adapter=lora, **options
        )

    location = hub.resolve(model, revision=revision, weights=not skip_loading_weights, code=trusted)
    resolved = hub.Resolved(str(model), location)
    if is_adapter(location):
        if lora and not lora.folder.samefile(location):
            raise ValueError(f"{model} holds an adapter itself, and only one can run: give its base model instead")
        lora = Adapter(location, str(model))
        if not has_weights(location):
            resolved = _base_of(lora, weights=not skip_loading_weights, code=trusted)
    if resolved.location.is_dir():
        return CausalLMFactory(resolved, skip_loading_weights, adapter=lora, **options)
    from autodeploy.factories.target.gguf import GgufFactory  # Other models are spared importing the library.

    return GgufFactory(resolved, skip_loading_weights, adapter=lora, **options)
