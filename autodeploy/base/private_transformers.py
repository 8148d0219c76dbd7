"""Every private name of transformers that we use. Any 5.x may be installed, so one that is missing fails by name."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from packaging.version import Version
from transformers.utils.hub import cached_files

from autodeploy.base.errors import lacking_name, private_member
from autodeploy.base.log import logger

_KERNELS_LAYERS = "kernels._internals.layer.layer"
_KERNELS_WITH_THE_CLASS = Version("0.19.3")


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *args: private_member(owner, name)(*args)


fill_weights = _method("_init_weights")  # Of a model, for one of its modules.
mtp_logits = _method("_project_to_logits")  # Of an MTP head.
apply_gate = _method("_apply_gate")  # Of a layer's experts, as is the next.
apply_post_expert_norm = _method("_apply_post_expert_norm")


def can_fill_weights(module: torch.nn.Module) -> bool:
    return hasattr(module, "_init_weights")


def ignored_keys(model: Any) -> list[str]:
    """Patterns of the stored keys that the model has no use for."""
    return list(private_member(model, "_keys_to_ignore_on_load_unexpected") or ())


def keys_shared_with_mtp(model: Any) -> list[str]:
    """Few models have any. Were this renamed, their heads would be refused for the tensors that they then lack."""
    return list(getattr(model, "_keys_shared_with_mtp", ()))


def decodes_as_its_backend(tokenizer: Any) -> bool:
    """Whether a tokenizer's class adds nothing to the decoding that the `tokenizers` library does for it."""
    from transformers import TokenizersBackend

    return isinstance(tokenizer, TokenizersBackend) and all(
        getattr(type(tokenizer), name) is private_member(TokenizersBackend, name) for name in ("decode", "_decode")
    )


def set_implementation(config: Any, name: str) -> None:
    for setting in ("_attn_implementation", "_experts_implementation"):
        private_member(config, setting)
        setattr(config, setting, name)


def fetch_existing(repository: str, names: list[str], **place: Any) -> None:
    """Downloads those of the files that the repository has."""
    option = "_raise_exceptions_for_missing_entries"
    if option not in inspect.signature(cached_files).parameters:
        raise lacking_name(cached_files, option)
    cached_files(repository, names, **place, **{option: False})


def with_candidate_generator(model: Any, make: Callable[..., Any]) -> Any:
    """A model that shares everything with this one, and gets its drafts from `make(usual maker, **arguments)`."""
    usual, twin = private_member(model, "_get_candidate_generator"), copy.copy(model)
    twin._get_candidate_generator = lambda **arguments: make(usual, **arguments)
    return twin


@contextlib.contextmanager
def context_variables_per_thread() -> Iterator[None]:
    """Keeps an export and the models that other threads run from overwriting each other's state.

    While one thread exports, `torch.compiler.is_compiling()` is true on all. Transformers and its `kernels` package
    then store their context variables in globals, which TorchDynamo needs and a non-strict export does not.
    """
    from transformers.utils import output_capturing

    classes = [private_member(output_capturing, "CompileableContextVar")]
    if of_kernels := getattr(sys.modules.get(_KERNELS_LAYERS), "CompileableContextVar", None):
        classes.append(of_kernels)
    elif Version(getattr(sys.modules.get("kernels"), "__version__", "0")) >= _KERNELS_WITH_THE_CLASS:
        # That package is optional, and should not stop every compile.
        logger.warning("%s has no CompileableContextVar: run no other model while an engine starts.", _KERNELS_LAYERS)
    per_thread: dict[str, Any] = {
        "get": lambda variable: variable.context_var.get(),
        "set": lambda variable, value: variable.context_var.set(value),
        "reset": lambda variable, token: variable.context_var.reset(token),
    }
    with contextlib.ExitStack() as stack:
        for variable_class in classes:
            stack.enter_context(mock.patch.multiple(variable_class, **per_thread))
        yield
