"""The factory for any causal language model that transformers defines."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch.fx import GraphModule

from autodeploy.core.config import DTYPES
from autodeploy.core.disk_cache import file_identities, remembered
from autodeploy.core.errors import UnsupportedModelError
from autodeploy.core.interfaces import WeightSource
from autodeploy.factories import implementations, tracing
from autodeploy.factories.base import Factory
from autodeploy.factories.hollow import StreamWeights, hollow_out
from autodeploy.factories.keymap import KeyMap, Remapping, Source, fit, remapping, tied_groups
from autodeploy.factories.rotary import fix_rotary_length, short_lengths
from autodeploy.factories.tokenizer import load_tokenizer
from autodeploy.factories.weights import MappedWeights, RandomWeights
from autodeploy.kernels.weight_format import WeightFormat

_DEFAULT_MAX_POSITIONS = 2048


class Layout(NamedTuple):
    """The target's sizes and weight names that a draft head needs. The names are those in the target's graph."""

    hidden_size: int
    layers: int
    embedding: str
    output: str
    output_bias: str | None


class CausalLMFactory(Factory):
    """Provides a causal LM's config, graph and weights, without ever holding the whole model in memory.

    `max_seq_len` fixes the RoPE frequencies of a model that would choose them by each sequence's length.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        skip_loading_weights: bool = False,
        *,
        max_seq_len: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, skip_loading_weights, **options)
        # Caching these fields on disk saves later starts from importing transformers' model code.
        facts = remembered(["config", self._definition], self._config_facts)
        self.vocab_size: int = facts["vocab_size"]
        self.max_positions: int = facts["max_position_embeddings"] or _DEFAULT_MAX_POSITIONS
        self.eos_token_ids = self._eos_token_ids(facts["eos_token_id"])
        self.image_token: int | None = facts["image_token"]
        self._has_vision = facts["has_vision"]
        self._length = min(max_seq_len or self.max_positions, self.max_positions)
        self._is_long = [self._length > short for short in facts["short_lengths"]]
        self._stated_dtype = DTYPES.get(facts["dtype"], torch.float32)

    @functools.cached_property
    def weights(self) -> WeightSource:
        if self.checkpoint is None:
            return RandomWeights(self._meta_model, self.stored_dtype)
        return MappedWeights(self.checkpoint, self._key_map.sources, lambda: self._meta_model)

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(*remembered(["layout", self.structure_key()], self._layout))

    @functools.cached_property
    def image_entry(self) -> str | None:
        """The path in the graph of the module whose output is replaced by image embeddings."""
        if self.image_token is None:
            return None
        return tracing.traced_path(remembered(["entry", self._definition], self._embedding_path))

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

    def load_tokenizer(self) -> Any:
        """The model's own tokenizer; `None` if it has none."""
        return load_tokenizer(self.folder, trust_remote_code=self.trust_remote_code)

    def vocabulary(self) -> dict[str, int]:
        """The id of each of its tokenizer's tokens; empty if it has no tokenizer."""
        tokenizer = self.load_tokenizer()
        return {} if tokenizer is None else tokenizer.get_vocab()

    def stop_ids(self, tokenizer: Any) -> set[int]:
        """The EOS token ids, from the model's config and the tokenizer."""
        stated = getattr(tokenizer, "eos_token_id", None)
        return self.eos_token_ids | (set() if stated is None else {stated})

    def weight_bytes(self, rounding: WeightFormat | None) -> int:
        """The size of the weights, with floating-point ones in the format `rounding`, or as stored."""
        if self.checkpoint and self.is_quantized:
            sizes = [(entry.format, math.prod(entry.shape)) for entry in self.checkpoint.entries.values()]
        else:
            count = remembered(["size", self._definition], lambda: self._meta_model.num_parameters())
            sizes = [(WeightFormat.of(self.stored_dtype), count)]
        return int(sum(stored.rounded_to(rounding).bytes_per_weight * count for stored, count in sizes))

    def structure_key(self) -> list[Any]:
        """The compile cache key for everything that determines the exported graph."""
        return [self._definition, self._is_long, [group for group in self._key_map.groups if len(group) > 1]]

    def weights_key(self) -> list[Any]:
        """The compile cache key for the checkpoint's files."""
        files = self.checkpoint.files if self.checkpoint else []
        return file_identities(files)

    def build_model(self, implementation: str = "eager") -> Any:
        """The model in float32 on the meta device, in eval mode."""
        config = self._read_config()  # A fresh copy, since building the model modifies it.
        chosen = {"attn_implementation": implementation, "experts_implementation": implementation}
        with (
            self._refusing("be built as a causal language model"),
            implementations.explain_errors(),
            torch.device("meta"),
        ):
            model = self.auto_class.from_config(
                config, dtype=torch.float32, trust_remote_code=self.trust_remote_code, **chosen
            )
        return model.eval()

    def hollow_model(self, implementation: str = "eager") -> tuple[Any, dict[torch.Tensor, str]]:
        """The model with placeholder weights that take no memory, and the name of each placeholder."""
        model = self.build_model(implementation)
        with self._refusing("be built as a causal language model"):
            names = hollow_out(model, self._key_map.groups)
            self.fix_rotary_length(model)
        return model, names

    def fix_rotary_length(self, model: Any) -> None:
        fix_rotary_length(model, self._length)

    def export(self) -> GraphModule:
        """Exports the graph that maps one token and its position to its logits."""
        model, names = self.hollow_model(implementations.register())
        with self._refusing("be exported"), implementations.explain_errors():
            return tracing.export(model, names)

    def eager_logits(self, sequences: Sequence[Sequence[int]], weights: WeightSource | None = None) -> torch.Tensor:
        """Transformers' float32 logits for sequences of equal length, with one weight in memory at a time."""
        model, names = self.hollow_model()
        with self._refusing("be run by transformers"), torch.no_grad(), StreamWeights(names, weights or self.weights):
            return model(input_ids=torch.tensor(sequences), use_cache=False).logits

    def remapping(self) -> Remapping:
        """The mapping from checkpoint keys to the model's names, for the files that are available locally."""
        return remapping(self._meta_model, self.stored_keys())

    @functools.cached_property
    def _meta_model(self) -> Any:
        return self.build_model()

    @functools.cached_property
    def _definition(self) -> list[Any]:
        code = sorted(self.folder.glob("*.py")) if self.trust_remote_code else []
        fields = self.read_json("config.json")
        fields.pop("quantization_config", None)  # The graph is the same however its weights are stored.
        return [fields, [file.read_text("utf-8") for file in code]]

    @functools.cached_property
    def _key_map(self) -> KeyMap:
        if self.checkpoint is None:
            return KeyMap({}, tied_groups(self._meta_model))
        key = ["keys", self._definition, self.weights_key()]
        sources, groups = remembered(key, self._fit)
        return KeyMap({name: Source(*source) for name, source in sources.items()}, groups)

    def _fit(self) -> KeyMap:
        assert self.checkpoint
        return fit(self._meta_model, self.checkpoint)

    def _config_facts(self) -> dict[str, Any]:
        config = self._read_config()
        names = ("vocab_size", "max_position_embeddings", "eos_token_id")
        facts = {name: getattr(config.get_text_config(), name, None) for name in names}
        if config.is_encoder_decoder or not facts["vocab_size"]:
            raise UnsupportedModelError(f"{self.name} is a {config.model_type} model, not a causal language model")
        has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and bool(config.sub_configs)
        return facts | {
            "dtype": str(config.dtype).removeprefix("torch."),
            "short_lengths": short_lengths(config.get_text_config()),
            "has_vision": has_vision,
            "image_token": getattr(config, "image_token_id", None) if has_vision else None,
        }

    def _embedding_path(self) -> str:
        with self._refusing("take images"):
            embedding = self._meta_model.get_input_embeddings()
            return next(path for path, module in self._meta_model.named_modules() if module is embedding)

    def _layout(self) -> Layout:
        model = self._meta_model
        in_graph = {name: group[0] for group in self._key_map.groups for name in group}
        paths = {module: path for path, module in model.named_modules()}
        with self._refusing("take a draft head"):
            embedding = paths[model.get_input_embeddings()]
            output = paths[model.get_output_embeddings()]
            names = in_graph[f"{embedding}.weight"], in_graph[f"{output}.weight"], in_graph.get(f"{output}.bias")
            config = model.config.get_text_config()
            return Layout(config.hidden_size, config.num_hidden_layers, *names)

    def _eos_token_ids(self, ids: Any) -> set[int]:
        if self.has_file("generation_config.json"):
            stated = self.read_json("generation_config.json").get("eos_token_id")
            ids = ids if stated is None else stated
        return {ids} if isinstance(ids, int) else set(ids or ())

    def _read_config(self) -> Any:
        fields = self.read_json("config.json")
        if fields.keys() & {"speculators_config", "dflash_config", "draft_vocab_size"}:
            raise UnsupportedModelError(
                f"{self.name} is a draft head. Give its target as the model, and the head in speculative_config"
            )
        with self._refusing("be loaded"):
            try:
                return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
            except ValueError as error:
                if "trust_remote_code" in str(error):
                    raise ValueError("it brings its own code. Pass trust_remote_code=True to run that") from error
                raise
