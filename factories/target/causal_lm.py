"""The factory for any causal language model that transformers defines."""

import contextlib
import copy
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch.fx import GraphModule

from autodeploy.base import progress
from autodeploy.base.disk_cache import deferred_writes, file_identities, remembered
from autodeploy.base.errors import CheckpointError, UnsupportedModelError, embedding_model_error, summary
from autodeploy.base.log import logger
from autodeploy.base.validation import is_integer
from autodeploy.core.config import DTYPES
from autodeploy.core.interfaces import WeightSource
from autodeploy.factories.base import Factory
from autodeploy.factories.checkpoint.keymap import KeyMap, Remapping, Source, fit, remapping, tied_groups
from autodeploy.factories.checkpoint.load_report import ReportingWeights
from autodeploy.factories.checkpoint.lora.adapter import AdaptedWeights, Adapter, AdapterMap
from autodeploy.factories.checkpoint.lora.branch import Branch
from autodeploy.factories.checkpoint.lora.reader import AdapterReader
from autodeploy.factories.checkpoint.mtp import StoredHead
from autodeploy.factories.checkpoint.tokenizer import has_tokenizer, load_tokenizer
from autodeploy.factories.checkpoint.weights import MappedWeights, RandomWeights
from autodeploy.factories.target import embedding_models, implementations, tracing
from autodeploy.factories.target.adaptable import describe_layers
from autodeploy.factories.target.config_facts import config_facts
from autodeploy.factories.target.hollow import StreamWeights, hollow_out
from autodeploy.factories.target.overrides import overridden_fields
from autodeploy.factories.target.rotary import switch_rope_by_row
from autodeploy.factories.target.streamed_products import StreamedProducts
from autodeploy.factories.target.time_steps import limit_time_steps
from autodeploy.kernels.adapter_weights import LAYERS, AdapterWeights
from autodeploy.kernels.weight_format import WeightFormat

T = TypeVar("T")
AddHooks = Callable[[Any], object]
"""Is given transformers' model before it runs."""


class Layout(NamedTuple):
    """The target's sizes and weight names that a draft head needs. The names are those in the target's graph."""

    hidden_size: int
    layers: int
    embedding: str
    output: str
    output_bias: str | None


def decoder_layers(model: Any) -> torch.nn.ModuleList | None:
    """The layers of transformers' model, if they form one list."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    lists = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    return next((layers for layers in lists if len(layers) == count), None)


class CausalLMFactory(Factory):
    """Provides a causal LM's config, graph and weights, without ever holding the whole model in memory.

    `rope_switches` are the lengths within `max_seq_len` beyond which the model changes its RoPE frequencies. If there
    are any, its graph has the input `rope_lengths`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        skip_loading_weights: bool = False,
        *,
        max_seq_len: int | None = None,
        adapter: Adapter | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, skip_loading_weights, **options)
        embedding_models.check_not_pooled(self.name, self.folder, self._config_fields, self.hf_overrides)
        self._settle(max_seq_len, adapter)

    def _settle(self, max_seq_len: int | None, adapter: Adapter | None) -> None:
        self.adapter = adapter
        self._traces_branches = False
        facts = self._remembered("config", self._config_facts)
        self.max_positions: int = facts["max_positions"]
        self.is_capped_for_sparsity: bool = facts["is_capped_for_sparsity"]
        self.image_token: int | None = facts["image_token"]
        self._has_vision = facts["has_vision"]
        longest = min(max_seq_len or self.max_positions, self.max_positions)
        self.rope_switches: list[int] = [switch for switch in facts["rope_switches"] if switch < longest]
        self._stated_dtype = DTYPES.get(facts["dtype"], torch.float32)
        self.vocab_size: int = (self.adapter_map and self.adapter_map.vocab_size) or facts["vocab_size"]
        self.eos_token_ids = self._eos_token_ids(facts["eos_token_id"])

    @functools.cached_property
    def weights(self) -> ReportingWeights:
        if self.adapter and self.adapter_map:
            return AdaptedWeights(self._base_weights, self._key_map.groups, self.adapter, self.adapter_map)
        return self._base_weights

    @functools.cached_property
    def adapter_map(self) -> AdapterMap | None:
        if (adapter := self.adapter) is None:
            return None
        groups = self._key_map.groups
        label = ["adapter", adapter.cache_key(), groups]
        return AdapterMap.from_json(self._remembered(label, lambda: adapter.fit(self._meta_model, groups)))

    def compiled_branches(self) -> dict[str, Branch]:
        """Those of its adapter, but for any in the vision tower, which transformers runs."""
        return self._in_language_model(self.adapter_map.branches) if self.adapter_map else {}

    def adapter_weights(self) -> AdapterWeights | None:
        return self.adapter.in_memory(self.compiled_branches()) if self.adapter else None

    def adapter_reader(self, max_rank: int) -> AdapterReader:
        return AdapterReader(self._meta_model, self._key_map.groups, self._base_weights, max_rank)

    def with_traced_branches(self) -> "CausalLMFactory":
        """The same model for what runs a graph without an engine: its export has the adapter as ordinary layers."""
        if not self.adapter:
            return self
        traced = copy.copy(self)
        traced._traces_branches = True
        return traced

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(*self._remembered(["layout", self.structure_key()], self._layout))

    @functools.cached_property
    def image_entry(self) -> str | None:
        """The path in the graph of the module whose output is replaced by image embeddings."""
        if self.image_token is None:
            return None
        return tracing.traced_path(self._remembered("entry", self._embedding_path))

    @property
    def auto_class(self) -> Any:
        return transformers.AutoModelForImageTextToText if self._has_vision else transformers.AutoModelForCausalLM

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype of the checkpoint's largest tensor, or the config's if it is quantised or no weights are loaded."""
        if self.checkpoint is None or not self.checkpoint.entries or self.is_quantized:
            return self._stated_dtype
        return max(self.checkpoint.entries.values(), key=lambda entry: torch.Size(entry.shape).numel()).dtype

    @property
    def is_quantized(self) -> bool:
        return self.checkpoint is not None and any(entry.quantized_as for entry in self.checkpoint.entries.values())

    @property
    def has_fp8_weights(self) -> bool:
        entries = self.checkpoint.entries.values() if self.checkpoint else ()
        return any(entry.format.codes == "e4m3" for entry in entries)

    def load_tokenizer(self) -> Any:
        """The adapter's tokenizer if it brings one, or else the model's; `None` if there is none."""
        if self.adapter and has_tokenizer(self.adapter.folder):
            return load_tokenizer(self.adapter.folder, self.adapter.name, trust_remote_code=self.trust_remote_code)
        return self._own_tokenizer()

    def vocabulary(self) -> dict[str, int]:
        """The id of each of its tokenizer's tokens; empty if it has no tokenizer."""
        tokenizer = self.load_tokenizer()
        return {} if tokenizer is None else tokenizer.get_vocab()

    def generation_config(self) -> dict[str, Any]:
        """What the checkpoint says of generating, in the fields of a generation_config.json."""
        return self.read_json("generation_config.json") if self.has_file("generation_config.json") else {}

    def stop_ids(self, tokenizer: Any) -> set[int]:
        """The tokens at which transformers ends an answer, or the tokenizer's EOS if there are none."""
        tokenizer_eos = getattr(tokenizer, "eos_token_id", None)
        if tokenizer_eos is None or tokenizer_eos in self.eos_token_ids:
            return self.eos_token_ids
        if self.eos_token_ids:
            logger.warning(
                "Answers end at the ids %s, as in transformers, and not at the tokenizer's EOS, %s. "
                "To end there too, pass hf_overrides={'eos_token_id': %s}.",
                *(sorted(self.eos_token_ids), tokenizer.eos_token, sorted({*self.eos_token_ids, tokenizer_eos})),
            )
        return self.eos_token_ids or {tokenizer_eos}

    def weight_bytes(self, rounding: WeightFormat | None) -> int:
        """The size of the weights, with floating-point ones in the format `rounding`, or as stored."""
        if self.checkpoint and self.is_quantized:
            sizes = [(entry.format, math.prod(entry.shape)) for entry in self.checkpoint.entries.values()]
        else:
            count = self._remembered("size", lambda: self._meta_model.num_parameters())
            sizes = [(WeightFormat.of(self.stored_dtype), count)]
        return int(sum(stored.rounded_to(rounding).bytes_per_weight * count for stored, count in sizes))

    def structure_key(self) -> list[Any] | None:
        """The compile cache key for everything that determines the exported graph."""
        key: list[Any] = [self._definition, self.rope_switches, [group for group in self._groups if len(group) > 1]]
        if self.adapter and self.adapter_map:
            shapes = {name: entry.shape for name, entry in self.adapter.checkpoint.entries.items()}
            key += [self.adapter_map, shapes, self._traces_branches]
        return key

    def weights_key(self) -> list[Any]:
        """The compile cache key for the files of the checkpoint and the adapter."""
        checkpoints = self.checkpoint, self.adapter and self.adapter.checkpoint
        return file_identities(file for checkpoint in checkpoints if checkpoint for file in checkpoint.files)

    def build_model(self, implementation: str = "eager") -> Any:
        """The model with its adapter, in float32 on the meta device, in eval mode.

        One that is for tracing leaves its adapter's branches to the passes.
        """
        model = self._build_base(implementation)
        if self.adapter and self.adapter_map:
            runs_branches = implementation == "eager" or self._traces_branches
            self.adapter.attach(model, self.adapter_map, runs_branches=runs_branches)
        return model.eval()

    def hollow_model(self, implementation: str = "eager") -> tuple[Any, dict[torch.Tensor, str]]:
        """The model with placeholder weights that take no memory, and the name of each placeholder.

        An eager one computes as transformers does. Any other is for tracing one token.
        """
        model = self.build_model(implementation)
        with self._refusing("be built as a causal language model"):
            names = hollow_out(model, self._groups)
            if implementation != "eager":
                switch_rope_by_row(model, self.rope_switches)
                limit_time_steps(model)
        return model, names

    def export(self) -> GraphModule:
        """Exports the graph that maps one token and its position to its logits, and a hybrid's states to the next."""
        from autodeploy.factories.target import state_tracing

        implementation = implementations.register()
        model, names = self.hollow_model(implementation)
        rope_lengths = [tracing.one_index()] if self.rope_switches else []
        with self._refusing("be exported"), implementations.explain_errors():
            if state_tracing.has_states(model):
                states = state_tracing.zero_states(self.hollow_model(implementation)[0])
                example = tracing.one_index(), tracing.one_index(), states, *rope_lengths
                module = tracing.export_module(state_tracing.OneTokenWithStates(model), names, *example)
            else:
                module = tracing.export(model, names, *rope_lengths)
        adapted = {} if self._traces_branches else self.compiled_branches()
        layers = self._in_language_model(dict(model.named_modules(remove_duplicate=False)))
        module.meta[LAYERS] = describe_layers(layers, names, module, adapted)
        return module

    def eager_logits(
        self,
        sequences: Sequence[Sequence[int]],
        weights: WeightSource | None = None,
        add_hooks: AddHooks = id,
        products: StreamedProducts | None = None,
    ) -> torch.Tensor:
        """Transformers' float32 logits for sequences of equal length, with one weight in memory at a time."""
        model, names = self.hollow_model()
        add_hooks(model)
        unread = {name: placeholder.numel() for placeholder, name in names.items()}

        def read(name: str) -> torch.Tensor:
            stored = (weights or self.weights).read(name)
            stage.advance(unread.pop(name, 0))
            return stored

        with (
            progress.stage(f"Running {self.name} in transformers", sum(unread.values())) as stage,
            self._refusing("be run by transformers"),
            torch.no_grad(),
            StreamWeights(names, read, products or StreamedProducts()),
        ):
            return model(input_ids=torch.tensor(sequences), use_cache=False).logits

    def remapping(self) -> Remapping:
        """The mapping from checkpoint keys to the model's names, for the files that are available locally."""
        return remapping(self._meta_model, self.stored_keys())

    def stored_mtp_head(self) -> Any:
        """Where its checkpoint has an MTP head. That has no `keys` if there is none."""
        return StoredHead(self.checkpoint, self.stored_keys())

    def _own_tokenizer(self) -> Any:
        return load_tokenizer(self.folder, self.folder_name, trust_remote_code=self.trust_remote_code)

    def _remembered(self, label: Any, compute: Callable[[], Any]) -> Any:
        """Keeps a fact about the model in the compile cache, which spares later starts transformers' model code."""
        with deferred_writes(), self.opened.reading():
            return remembered([label, self._definition], compute)

    def _build_base(self, implementation: str) -> Any:
        config = self._read_config()  # A fresh copy, since building the model modifies it.
        chosen = {"attn_implementation": implementation, "experts_implementation": implementation}
        with (
            self._naming_a_bare_model(),
            self._refusing("be built as a causal language model"),
            implementations.explain_errors(),
            torch.device("meta"),
        ):
            return self.auto_class.from_config(
                config, dtype=torch.float32, trust_remote_code=self.trust_remote_code, **chosen
            )

    @functools.cached_property
    def _meta_model(self) -> Any:
        """Without the adapter."""
        return self._build_base("eager").eval()

    @functools.cached_property
    def _base_weights(self) -> ReportingWeights:
        if self.checkpoint is None:
            return RandomWeights(self._meta_model, self.stored_dtype)
        return MappedWeights(self.checkpoint, self._key_map.sources, lambda: self._meta_model)

    @property
    def _groups(self) -> list[list[str]]:
        return (self.adapter_map or self._key_map).groups

    @functools.cached_property
    def _config_fields(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @functools.cached_property
    def _definition(self) -> list[Any]:
        code = sorted(self.folder.glob("*.py")) if self.trust_remote_code else []
        # The graph is the same however its weights are stored.
        fields = {name: value for name, value in self._config_fields.items() if name != "quantization_config"}
        return [fields, self.hf_overrides, [file.read_text("utf-8") for file in code]]

    @functools.cached_property
    def _key_map(self) -> KeyMap:
        if self.checkpoint is None:
            return KeyMap({}, tied_groups(self._meta_model))
        sources, groups = self._remembered(["keys", self.weights_key()], self._fit)
        return KeyMap({name: Source(*source) for name, source in sources.items()}, groups)

    def _fit(self) -> KeyMap:
        assert self.checkpoint
        is_cut = "num_hidden_layers" in self.hf_overrides.get("text_config", self.hf_overrides)
        model = self._meta_model
        with self._naming_a_bare_model():
            return fit(model, self.checkpoint, is_cut=is_cut, mtp_keys=self.stored_mtp_head().keys)

    @contextlib.contextmanager
    def _naming_a_bare_model(self) -> Iterator[None]:
        """A model that was saved without a head, and cannot be given one, is for embeddings."""
        try:
            yield
        except (CheckpointError, UnsupportedModelError) as error:
            if (architecture := embedding_models.bare_architecture(self._config_fields)) is None:
                raise
            sign = f"a {architecture}, without an output layer"
            raise embedding_model_error(self.name, sign, f"As a language model: {summary(error)}") from error

    def _config_facts(self) -> dict[str, Any]:
        config = self._read_config()
        return config_facts(config, self.name) | {"eos_token_id": self._stated_eos(config)}

    def _stated_eos(self, config: Any) -> Any:
        """What transformers takes where there is no generation_config.json."""
        return transformers.GenerationConfig.from_model_config(config).eos_token_id

    def _embedding_path(self) -> str:
        with self._refusing("take images"):
            embedding = self._meta_model.get_input_embeddings()
            return next(path for path, module in self._meta_model.named_modules() if module is embedding)

    def _in_language_model(self, by_path: dict[str, T]) -> dict[str, T]:
        if not self._has_vision:
            return by_path
        parts = tuple(f"{path}." for path in self._remembered("language model", self._language_model_paths))
        return {path: entry for path, entry in by_path.items() if f"{path}.".startswith(parts)}

    def _language_model_paths(self) -> list[str]:
        model = self._meta_model
        parts = model.get_input_embeddings(), model.get_decoder(), model.get_output_embeddings()
        return [path for path, module in model.named_modules() if module in parts]

    def _layout(self) -> Layout:
        model = self._meta_model
        in_graph = {name: group[0] for group in self._groups for name in group}
        paths = {module: path for path, module in model.named_modules()}
        with self._refusing("take a draft head"):
            embedding = paths[model.get_input_embeddings()]
            output = paths[model.get_output_embeddings()]
            names = in_graph[f"{embedding}.weight"], in_graph[f"{output}.weight"], in_graph.get(f"{output}.bias")
            config = model.config.get_text_config()
            return Layout(config.hidden_size, config.num_hidden_layers, *names)

    def _eos_token_ids(self, from_config: Any) -> set[int]:
        generation = self.generation_config()
        choices: Any = self.hf_overrides.get("eos_token_id"), generation.get("eos_token_id"), from_config, []
        stated: Any = next(ids for ids in choices if ids is not None)
        ids = stated if isinstance(stated, list | tuple) else [stated]
        if not all(map(is_integer, ids)):
            raise CheckpointError(f"eos_token_id of {self.name} must be a token id or a list of them; got {stated!r}")
        return set(ids)

    def _read_config(self) -> Any:
        config = self._stored_config()
        if not self.hf_overrides:
            return config
        fields = overridden_fields(config, self._config_fields, self.hf_overrides)
        with self._refusing("be loaded with these hf_overrides"):
            if fields.get("model_type") != self._config_fields.get("model_type"):
                return transformers.AutoConfig.for_model(**fields)
            return type(config).from_dict(fields, name_or_path=config.name_or_path)

    def _stored_config(self) -> Any:
        if self._config_fields.keys() & {"speculators_config", "dflash_config", "draft_vocab_size", "markov_rank"}:
            raise UnsupportedModelError(
                f"{self.name} is a draft head. Give its target as the model, and the head in speculative_config"
            )
        with self._refusing("be loaded"):
            if model_type := self.hf_overrides.get("model_type"):  # The stated one may need code of its own.
                return transformers.AutoConfig.for_model(
                    **copy.deepcopy(self._config_fields) | {"model_type": model_type}
                )
            try:
                return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
            except ValueError as error:
                if "trust_remote_code" in str(error):
                    raise ValueError("it brings its own code. Pass trust_remote_code=True to run that") from error
                raise
