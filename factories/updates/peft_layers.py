"""Reads the tensors of a model that PEFT has wrapped: with its adapter merged into the base, or beside it."""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from autodeploy.base.errors import CheckpointError, UnsupportedModelError, summary
from autodeploy.factories.updates.offer import Offer, TensorCheckpoint, unwrapped_name

_BASE_LAYER = ".base_layer."
_ORIGINAL = ".original_module."
# In memory, the adapter's name follows each of these. Files leave it out.
_NAMED = re.compile(
    r"(?P<layer>.+)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|modules_to_save)"
    r"\.(?!weight$|bias$)(?P<adapter>[^.]+)(?P<rest>\..+)?"
)


def has_peft_names(names: Any) -> bool:
    return any(_BASE_LAYER in name or _ORIGINAL in name or ".lora_" in name for name in names)


def _plain_name(name: str) -> str:
    return re.sub(r"(\.base_layer|\.original_module|\.token_adapter)+\.", ".", name)


def _tuner_layers(model: Any) -> dict[str, Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return {unwrapped_name(path): layer for path, layer in model.named_modules() if isinstance(layer, BaseTunerLayer)}


def _active_adapters(layers: Mapping[str, Any]) -> set[str]:
    return {name for layer in layers.values() if not layer.disable_adapters for name in layer.active_adapters}


def _as_saved(tensors: Mapping[str, Tensor], active: set[str] | None) -> dict[str, Tensor]:
    """Under the names of PEFT's files. A trained copy of a whole module takes the place of its original."""
    base, adapters = {}, {}
    for name, tensor in tensors.items():
        if not (found := _NAMED.fullmatch(name)):
            base[_plain_name(name)] = tensor
        elif active is None or found["adapter"] in active:
            part = "" if found["part"] == "modules_to_save" else f".{found['part']}"
            rest = "" if part == ".lora_magnitude_vector" else found["rest"] or ""
            if (saved := _plain_name(found["layer"] + part + rest)) in adapters:
                raise CheckpointError(f"{saved} is given for several adapters, and the engine runs one")
            adapters[saved] = tensor
    return base | adapters


def apart(offer: Offer) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The base's tensors and the adapter's, and for a model the scaling of each adapted layer."""
    if offer.model is None:
        return _as_saved(offer.tensors, None), {}
    layers = _tuner_layers(offer.model)
    if any(layer.merged for layer in layers.values()) or len(active := _active_adapters(layers)) != 1:
        raise CheckpointError(f"The engine runs one adapter, so {offer.name} must have one that is active, unmerged")
    [name] = active
    scalings = {path: layer.scaling[name] for path, layer in layers.items() if name in getattr(layer, "scaling", ())}
    return _as_saved(offer.tensors, active), scalings


def _setting(layer: Any) -> str:
    if layer.disable_adapters:
        return "disabled"
    if layer.merged:
        return "merged"
    scalings = getattr(layer, "scaling", {})
    return ", ".join(f"{name!r} scaled by {scalings.get(name)}" for name in layer.active_adapters)


def require_same_settings(offer: Offer, own_model: Any) -> None:
    """For an engine that was started from a PEFT model. Its graph has PEFT's layers as they were set then."""
    layers = _tuner_layers(offer.model)
    for path, own in _tuner_layers(own_model).items():
        if path in layers and _setting(layers[path]) != _setting(own):
            raise CheckpointError(
                f"The adapter of {path} is {_setting(layers[path])} in {offer.name}, and {_setting(own)} in the model "
                "that the engine was started from. Only a new engine can run it"
            )


def _merged_copy(layer: Any) -> dict[str, Tensor]:
    """PEFT merges a copy, since unmerging would not give the trainer its bits back."""
    merged = copy.deepcopy(layer)
    for part in _tuner_layers(merged).values():
        if not (part.merged or part.disable_adapters):
            part.merge()
    return {unwrapped_name(name): tensor for name, tensor in merged.state_dict().items()}


def merged(offer: Offer) -> TensorCheckpoint:
    """As after `merge_and_unload`. Only a layer or two are merged at a time."""
    if offer.model is None:
        raise CheckpointError(
            f"{offer.name} are those of a PEFT adapter, and the engine was started without adapter=. Give the PEFT "
            "model itself, whose adapter is then merged"
        )
    layers = _tuner_layers(offer.model)
    own = tuple(
        f"{owner}.{name}."
        for path, layer in layers.items()
        for owner in (path, "base_model")  # The tuner holds what its layers share, such as VeRA's projections.
        for name in (*layer.adapter_layer_names, *layer.other_param_names)
    )
    tensors = {name: tensor for name, tensor in offer.tensors.items() if not name.startswith(own)}
    state_of = functools.lru_cache(2)(lambda path: _merged_copy(layers[path]))
    computed: dict[str, Callable[[], Tensor]] = {}

    def read(path: str, name: str) -> Tensor:
        return state_of(path)[name]

    for name in tensors:
        if _BASE_LAYER in name and (path := name.partition(_BASE_LAYER)[0]) in layers:
            computed[_plain_name(name)] = functools.partial(read, path, name.removeprefix(f"{path}."))
    if any(hasattr(parameter, "full_tensor") for parameter in offer.model.parameters()):
        raise UnsupportedModelError(f"{offer.name} is sharded, so its adapter cannot be merged: give merged tensors")
    try:
        next(iter(computed.values()), lambda: None)()
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise UnsupportedModelError(f"The adapter of {offer.name} cannot be merged: {summary(error)}") from error
    return TensorCheckpoint(offer.name, _as_saved(tensors, _active_adapters(layers) if layers else None), computed)
