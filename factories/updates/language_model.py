"""Receives new weights for one of transformers' models: a target, a draft model or an assistant."""

import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from autodeploy.base.errors import CheckpointError, UnsupportedModelError, summary
from autodeploy.factories.base import Factory
from autodeploy.factories.checkpoint.extra_tensors import harmless_extras
from autodeploy.factories.checkpoint.keymap import Source, listed, tied_groups
from autodeploy.factories.checkpoint.lora.adapter import Adapter, is_adapter, stored_layer
from autodeploy.factories.checkpoint.mtp import head_keys
from autodeploy.factories.checkpoint.quantized.cache_scales import is_cache_scale
from autodeploy.factories.checkpoint.quantized.checkpoint import QuantizedCheckpoint
from autodeploy.factories.checkpoint.quantized.schemes import scheme_of
from autodeploy.factories.checkpoint.reader import Checkpoint
from autodeploy.factories.checkpoint.weight_files import has_weights
from autodeploy.factories.checkpoint.weights import MappedWeights
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.in_memory import InMemoryFactory
from autodeploy.factories.target.overrides import overridden_fields
from autodeploy.factories.updates import peft_layers
from autodeploy.factories.updates.configs import differences, refuse_differences
from autodeploy.factories.updates.new_weights import FittedWeights, NewWeights, require_fit, tied_names
from autodeploy.factories.updates.offer import Offer, TensorCheckpoint


@dataclasses.dataclass
class Blueprint:
    """What is needed to build a model on the meta device again, once its files or its original are gone.

    Nothing is built before the first update. `built` is given for a model that has no config.json.
    """

    name: str
    groups: list[list[str]]  # The tensors that its checkpoint ties.
    built: Any = None
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    auto_class: str = "AutoModelForCausalLM"
    code_folder: Path | None = None  # Only if it brings code of its own, which is trusted.
    config_folder: Path | None = None  # Only if it is given apart from the weights.
    quantization: Mapping[str, Any] | None = None
    unused_keys: Collection[str] = ()  # Those of its checkpoint that the load passed over.

    @classmethod
    def of(cls, factory: CausalLMFactory) -> "Blueprint":
        sources, groups = factory._key_map
        if isinstance(factory, InMemoryFactory):
            return cls(factory.name, groups, factory._meta_model)
        fields = factory._config_fields
        used = {key for source in sources.values() for key in source.keys}
        return cls(
            factory.name,
            groups,
            fields=fields,
            overrides=factory.hf_overrides,
            auto_class="AutoModelForImageTextToText" if factory._has_vision else cls.auto_class,
            code_folder=factory.folder.absolute() if factory.trust_remote_code and "auto_map" in fields else None,
            config_folder=None if factory.folder == factory.location else factory.folder.absolute(),
            quantization=factory.quantization_config if factory.location.is_dir() else None,
            unused_keys=factory.checkpoint.entries.keys() - used if factory.checkpoint else (),
        )

    @functools.cached_property
    def model(self) -> Any:
        return self.build() if self.built is None else self.built

    def build(self) -> Any:
        """A new one, which the caller may change."""
        if self.built is not None:
            return copy.deepcopy(self.built)
        config = self._parsed(self.fields)
        if self.overrides:
            config = self._parsed(overridden_fields(config, self.fields, self.overrides))
        options = {"attn_implementation": "eager", "trust_remote_code": self.code_folder is not None}
        with torch.device("meta"):
            return getattr(transformers, self.auto_class).from_config(config, dtype=torch.float32, **options).eval()

    def check_fields(self, name: str, fields: Mapping[str, Any]) -> None:
        """Takes those of a config.json."""
        if fields == self.fields:
            return
        types = [self.fields.get("model_type"), *(config.model_type for config in self._configs)]
        if (model_type := fields.get("model_type")) not in types:
            refuse_differences(name, self.name, {"model_type": (model_type, types[-1])})
        alike = next((config for config in self._configs if config.model_type == model_type), self._configs[0])
        try:
            config = type(alike).from_dict(copy.deepcopy(dict(fields)) | {"model_type": alike.model_type})
        except Exception as error:
            raise CheckpointError(f"The config of {name} cannot be read: {summary(error)}") from error
        self.check_config(name, config)

    def check_config(self, name: str, config: Any) -> None:
        """A field that one config lacks counts only if transformers knows it, or the model's code names it."""
        alike = [own for own in self._configs if own.model_type == config.model_type] or self._configs
        differing = differences(config.to_dict(), [own.to_dict() for own in alike])
        refuse_differences(name, self.name, {field: pair for field, pair in differing.items() if self._reads(field)})

    def _reads(self, field: str) -> bool:
        name, _, rest = field.partition(".")
        config = self._configs[0]
        while rest and name in config.sub_configs:
            config, (name, _, rest) = getattr(config, name), rest.partition(".")
        if hasattr(type(config), name) or name in inspect.signature(type(config)).parameters:
            return True
        try:
            return name in inspect.getsource(sys.modules[type(self.model).__module__])
        except (OSError, TypeError):
            return True

    @functools.cached_property
    def _configs(self) -> list[Any]:
        """As it is stored, and as the model has it."""
        return [self._parsed(self.fields), self.model.config] if self.fields else [self.model.config]

    def _parsed(self, fields: Mapping[str, Any]) -> Any:
        fields = copy.deepcopy(dict(fields))
        if self.code_folder and "model_type" not in self.overrides:
            own = transformers.AutoConfig.from_pretrained(self.code_folder, trust_remote_code=True)
            return type(own).from_dict(fields, name_or_path=own.name_or_path)
        model_type = self.overrides.get("model_type") or fields.pop("model_type")
        return transformers.CONFIG_MAPPING[model_type].from_dict(fields | {"model_type": model_type})


@dataclasses.dataclass
class NewAdapter:
    """New values for the adapter that a model was started with: a folder's, or else tensors."""

    folder: Adapter | None = None
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    scalings: dict[str, float] = dataclasses.field(default_factory=dict)  # For all layers of a model in memory.


class ModelWeights(NewWeights):
    adapter: NewAdapter | None = None
    gguf: CausalLMFactory | None = None
    checkpoint: Checkpoint | None = None  # All that was offered, which may include an MTP head.


class ModelReceiver:
    """`adapted` is the model's factory if it has an adapter, which may replace, untie and resize tensors."""

    def __init__(self, blueprint: Blueprint, adapted: CausalLMFactory | None = None) -> None:
        self.blueprint = blueprint
        self._adapter_map = adapted.adapter_map if adapted else None
        self._replaced: dict[str, tuple[int, ...]] = {}
        if adapted and adapted.adapter and self._adapter_map:
            entries = adapted.adapter.checkpoint.entries
            self._replaced = {name: entries[key].shape for name, key in self._adapter_map.replaced.items()}

    @classmethod
    def of(cls, factory: CausalLMFactory) -> "ModelReceiver":
        return cls(Blueprint.of(factory), factory if factory.adapter else None)

    def receive(self, offer: Offer) -> ModelWeights:
        new = ModelWeights()
        location = offer.location
        if location and is_adapter(location):
            self._take_adapter(new, Adapter(location, offer.name), offer)
            if not has_weights(location):
                return new
        if offer.is_gguf:
            self._take_gguf(new, offer)
        else:
            self._take_base(new, self.checkpoint_of(offer, new), offer)
        return new

    def checkpoint_of(self, offer: Offer, new: ModelWeights) -> Checkpoint:
        """The base's tensors, once any config has been checked. An adapter's go to `new`."""
        if offer.has_config:
            self.blueprint.check_fields(offer.name, Factory(offer.resolved).read_json("config.json"))
            return offer.checkpoint()
        if offer.model is not None:
            self._check_model(offer)
        checkpoint = offer.checkpoint()
        if peft_layers.has_peft_names(offer.tensors):
            if not peft_layers.has_peft_names(group[0] for group in self.blueprint.groups):
                checkpoint = self._without_adapter(new, offer)
            elif offer.model is not None:
                peft_layers.require_same_settings(offer, self.blueprint.model)
        has_scales = any(
            "scale" in key or not entry.dtype.is_floating_point for key, entry in checkpoint.entries.items()
        )
        if (quantization := self.blueprint.quantization) and has_scales:
            on_host = TensorCheckpoint(offer.name, {key: checkpoint.read(key).cpu() for key in checkpoint.entries})
            return QuantizedCheckpoint(on_host, scheme_of(dict(quantization), self.blueprint.name))
        return checkpoint

    def open_gguf(self, offer: Offer) -> CausalLMFactory:
        from autodeploy.factories.target.gguf import GgufFactory  # Other models are spared importing the library.

        factory = GgufFactory(offer.resolved, hf_config_path=self.blueprint.config_folder)
        self.blueprint.check_fields(offer.name, factory._config_fields)
        return factory

    @functools.cached_property
    def _resized_model(self) -> Any:
        """With the shapes of the tensors that the adapter replaces."""
        if not (self._adapter_map and self._adapter_map.vocab_size):
            return self.blueprint.model
        model = self.blueprint.build()
        for name, shape in self._replaced.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(torch.empty(shape, device="meta")))
        return model

    def _check_model(self, offer: Offer) -> None:
        if any(name.startswith("prompt_encoder.") for name in offer.tensors):
            raise UnsupportedModelError(f"{offer.name} has a learnt prompt, which is not a change of weights")
        configs = (part.config for part in offer.model.modules() if isinstance(part, transformers.PreTrainedModel))
        if (config := copy.deepcopy(next(configs, None))) is not None:
            if self._adapter_map and self._adapter_map.vocab_size:  # The tensors' shapes are checked in its place.
                config.get_text_config().vocab_size = self.blueprint.model.config.get_text_config().vocab_size
            self.blueprint.check_config(offer.name, config)

    def _without_adapter(self, new: ModelWeights, offer: Offer) -> Checkpoint:
        if not self._adapter_map:
            return peft_layers.merged(offer)
        tensors, scalings = peft_layers.apart(offer)
        factors = {name: tensor.cpu() for name, tensor in tensors.items() if stored_layer(name)}
        new.adapter = NewAdapter(None, factors, scalings) if factors else None
        return TensorCheckpoint(offer.name, {name: tensor for name, tensor in tensors.items() if name not in factors})

    def _take_adapter(self, new: ModelWeights, adapter: Adapter, offer: Offer) -> None:
        if not self._adapter_map:
            raise ValueError(
                f"{offer.name} is an adapter, and the engine was started without adapter=. Give it to a request as "
                "lora_request, or merge it into its base"
            )
        new.adapter = NewAdapter(adapter)
        stored = adapter.checkpoint
        if not self._replaced and all(map(stored_layer, stored.entries)):
            return
        fitted = adapter.fit(self.blueprint.model, [*self.blueprint.groups])
        shapes = {name: stored.entries[key].shape for name, key in fitted.replaced.items()}
        if differing := {name for name, _ in shapes.items() ^ self._replaced.items()}:
            raise CheckpointError(f"{offer.name} and the running adapter do not replace alike: {listed(differing)}")
        sources = {name: Source([key]) for name, key in fitted.replaced.items()}
        weights = MappedWeights(stored, sources, lambda: self.blueprint.model)
        new.add(weights, tied_names(weights, sources, self._adapter_map.groups))

    def _take_gguf(self, new: ModelWeights, offer: Offer) -> None:
        factory = new.gguf = self.open_gguf(offer)
        self._add_base(new, factory.weights, [group[0] for group in factory._key_map.groups], is_model=True)

    def _take_base(self, new: ModelWeights, checkpoint: Checkpoint, offer: Offer) -> None:
        new.checkpoint, new.is_checkpoint = checkpoint, offer.has_config
        if not checkpoint.all_keys():
            return
        blueprint = self.blueprint
        in_memory_adapter = bool(new.adapter and not new.adapter.folder)
        model = self._resized_model if in_memory_adapter else blueprint.model
        keys = checkpoint.entries.keys() - {*blueprint.unused_keys}
        fitted = FittedWeights(model, checkpoint, keys - {*head_keys([*keys, *blueprint.unused_keys])})
        unexpected = set(fitted.unexpected)
        if offer.is_model:
            is_cut = "num_hidden_layers" in blueprint.overrides.get("text_config", blueprint.overrides)
            unexpected -= {*harmless_extras(model, unexpected, checkpoint.entries, is_cut=is_cut)}
        require_fit(offer, blueprint.name, unexpected, fitted.misfits)
        if any(map(is_cache_scale, {*checkpoint.all_keys()} - checkpoint.entries.keys())):
            new.take_cache_scales(checkpoint)
        if in_memory_adapter and self._adapter_map:
            new.add(fitted, tied_names(fitted, fitted.names, self._adapter_map.groups))
        else:
            self._add_base(new, fitted, fitted.names, is_model=offer.is_model)

    def _add_base(self, new: ModelWeights, weights: Any, given: Collection[str], *, is_model: bool) -> None:
        """What an adapter replaces stays the adapter's. What a model ties goes to all that the engine holds apart."""
        names = tied_names(weights, given, self.blueprint.groups)
        for group in [*self.blueprint.groups, *(tied_groups(self.blueprint.model) if is_model else ())]:
            if source := next((names[name] for name in group if name in names), None):
                names = dict.fromkeys(group, source) | names
        new.add(weights, {name: source for name, source in names.items() if name not in self._replaced})
