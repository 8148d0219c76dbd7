"""The factory for any causal language model that transformers defines."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch.fx import GraphModule

from autodeploy.core.config import DTYPES
from autodeploy.core.disk_cache import remembered
from autodeploy.core.errors import CheckpointError, UnsupportedModelError, summary
from autodeploy.core.interfaces import WeightSource
from autodeploy.factories import hub, tracing
from autodeploy.factories.checkpoint import Checkpoint
from autodeploy.factories.hollow import StreamWeights, hollow_out
from autodeploy.factories.keymap import KeyMap, Source, fit, tied_groups
from autodeploy.factories.weights import MappedWeights, RandomWeights

_LENGTH_WHEN_UNSTATED = 2048


class CausalLMFactory:
    """Gives a model's config, its graph and its weights, without ever holding the whole model in memory."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        skip_loading_weights: bool = False,
    ) -> None:
        self.name = str(model)
        self.trust_remote_code = bool(trust_remote_code)
        self.folder = hub.resolve(model, revision=revision, weights=not skip_loading_weights, code=trust_remote_code)
        # Remembering what is needed of the config spares a second start the import of transformers' model code.
        facts = remembered(["config", self._definition], self._config_facts)
        self.vocab_size: int = facts["vocab_size"]
        self.max_positions: int = facts["max_position_embeddings"] or _LENGTH_WHEN_UNSTATED
        self.eos_token_ids = self._eos_token_ids(facts["eos_token_id"])
        self._stated_dtype = DTYPES.get(facts["dtype"], torch.float32)
        self._checkpoint = None if skip_loading_weights else Checkpoint(self.folder)

    @functools.cached_property
    def weights(self) -> WeightSource:
        if self._checkpoint is None:
            return RandomWeights(self._outline, self._stored_dtype)
        return MappedWeights(self._checkpoint, self._key_map.sources, lambda: self._outline)

    def weight_bytes(self, dtype: torch.dtype | None) -> int:
        """The size of the weights in that type, or as stored."""
        count = remembered(["size", self._definition], lambda: sum(p.numel() for p in self._outline.parameters()))
        return count * (dtype or self._stored_dtype).itemsize

    def structure_key(self) -> list[Any]:
        """Everything that the exported graph depends on, apart from library versions."""
        return [self._definition, [group for group in self._key_map.groups if len(group) > 1]]

    def weights_key(self) -> list[Any]:
        files = self._checkpoint.files if self._checkpoint else []
        return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def build_model(self, attention: str = "eager") -> Any:
        """The model in float32 on the meta device, in eval mode."""
        config = self._read_config()  # Building writes to it.
        with self._refusing("be built as a causal language model"), torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation=attention, trust_remote_code=self.trust_remote_code
            )
        return model.eval()

    def export(self) -> GraphModule:
        """The graph that takes one token and its position to its logits."""
        model = self.build_model(tracing.register_attention())
        names = hollow_out(model, self._key_map.groups)
        with self._refusing("be exported"):
            return tracing.export(model, names)

    def eager_logits(self, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
        """What transformers computes in float32 for sequences of one length, with one weight in memory at a time."""
        model = self.build_model()
        names = hollow_out(model, self._key_map.groups)
        with self._refusing("be run by transformers"), torch.no_grad(), StreamWeights(names, self.weights):
            return model(input_ids=torch.tensor(sequences), use_cache=False).logits

    @functools.cached_property
    def _outline(self) -> Any:
        return self.build_model()

    @functools.cached_property
    def _definition(self) -> list[Any]:
        code = sorted(self.folder.glob("*.py")) if self.trust_remote_code else []
        return [self._read_json("config.json"), [file.read_text("utf-8") for file in code]]

    @functools.cached_property
    def _key_map(self) -> KeyMap:
        if (checkpoint := self._checkpoint) is None:
            return KeyMap({}, tied_groups(self._outline))
        key = ["keys", self._definition, self.weights_key()]
        sources, groups = remembered(key, lambda: fit(self._outline, checkpoint))
        return KeyMap({name: Source(*source) for name, source in sources.items()}, groups)

    @property
    def _stored_dtype(self) -> torch.dtype:
        if self._checkpoint is None or not self._checkpoint.entries:
            return self._stated_dtype
        return max(self._checkpoint.entries.values(), key=lambda entry: torch.Size(entry.shape).numel()).dtype

    def _config_facts(self) -> dict[str, Any]:
        config = self._read_config()
        names = ("vocab_size", "max_position_embeddings", "eos_token_id")
        facts = {name: getattr(config.get_text_config(), name, None) for name in names}
        if config.is_encoder_decoder or not facts["vocab_size"]:
            raise UnsupportedModelError(f"{self.name} is a {config.model_type} model, not a causal language model")
        return {**facts, "dtype": str(config.dtype).removeprefix("torch.")}

    def _eos_token_ids(self, ids: Any) -> set[int]:
        if (self.folder / "generation_config.json").exists():
            stated = self._read_json("generation_config.json").get("eos_token_id")
            ids = ids if stated is None else stated
        return {ids} if isinstance(ids, int) else set(ids or ())

    @contextlib.contextmanager
    def _refusing(self, action: str) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, OSError, MemoryError):
            raise
        except Exception as error:
            raise UnsupportedModelError(f"{self.name} cannot {action}: {summary(error)}") from error

    def _read_json(self, name: str) -> dict[str, Any]:
        file = self.folder / name
        if not file.is_file():
            raise FileNotFoundError(f"{self.folder} has no {name}: give a model in the Hugging Face layout")
        try:
            fields = json.loads(file.read_text("utf-8"))
        except ValueError as error:
            raise CheckpointError(f"{file} is not valid JSON in UTF-8: {error}") from error
        if not isinstance(fields, dict):
            raise CheckpointError(f"{file} must hold a JSON object")
        return fields

    def _read_config(self) -> Any:
        if self._read_json("config.json").get("quantization_config"):
            raise UnsupportedModelError(
                f"{self.name} is stored quantised. Give the original model, with quantization='int8' if you wish"
            )
        with self._refusing("be loaded"):
            try:
                return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
            except ValueError as error:
                if "trust_remote_code" in str(error):
                    raise ValueError("it brings its own code. Pass trust_remote_code=True to run that") from error
                raise
