"""The factory for a causal language model in a GGUF file."""

import copy
import functools
from typing import Any

import transformers

from autodeploy.factories.checkpoint.gguf import tokenizer
from autodeploy.factories.checkpoint.gguf.architectures import architecture_of
from autodeploy.factories.checkpoint.gguf.checkpoint import GgufCheckpoint
from autodeploy.factories.checkpoint.gguf.config import config_fields
from autodeploy.factories.checkpoint.gguf.generation import generation_fields, warn_of_other_samplers
from autodeploy.factories.checkpoint.gguf.metadata import check_metadata
from autodeploy.factories.checkpoint.gguf.mtp import GgufHead
from autodeploy.factories.checkpoint.gguf.original_config import check_config, fit_config
from autodeploy.factories.checkpoint.gguf.token_types import end_token_ids
from autodeploy.factories.checkpoint.gguf.weights import GgufWeights, fit_gguf
from autodeploy.factories.checkpoint.keymap import KeyMap, Remapping
from autodeploy.factories.checkpoint.load_report import LoadReport, ReportingWeights
from autodeploy.factories.checkpoint.reader import Checkpoint
from autodeploy.factories.target.causal_lm import CausalLMFactory


class GgufFactory(CausalLMFactory):
    """The config and the tokenizer are those at `hf_config_path`, or else made from the file's metadata."""

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:
        return None if self.skip_loading_weights else self._file

    @functools.cached_property
    def _base_weights(self) -> ReportingWeights:
        if self.skip_loading_weights:
            return super()._base_weights
        weights = GgufWeights(self._file, self._config_fields, self._key_map.sources)
        self._file.warn_of_widening()
        return weights

    def _own_tokenizer(self) -> Any:
        if (original := super()._own_tokenizer()) is None:
            return tokenizer.load_gguf_tokenizer(self._file.metadata, self.name, self._file.identity)
        original.chat_template = original.chat_template or tokenizer.chat_templates(self._file.metadata)
        return original

    def generation_config(self) -> dict[str, Any]:
        """The file's, under what the original's generation_config.json says."""
        return generation_fields(self._file.metadata) | super().generation_config()

    def vocabulary(self) -> dict[str, int]:
        return tokenizer.vocabulary(self._file.metadata)

    def stored_mtp_head(self) -> GgufHead:
        return GgufHead(self._file, self._config_fields)

    def remapping(self) -> Remapping:
        sources = LoadReport.of(self._file, self._key_map.sources).sources
        names = {key: name for name, keys in sources.items() for key in keys}
        tied = [group for group in self._key_map.groups if len(group) > 1]
        return Remapping([], {key: names.get(key) for key in self._file.all_keys()}, tied)

    @functools.cached_property
    def _file(self) -> GgufCheckpoint:
        with self.opened.reading():
            file = GgufCheckpoint(self.location)
        self.opened.add(file.files)
        architecture_of(file.metadata, self.name)  # Refuses one whose tensors we could misread.
        check_metadata(file.metadata, self.name)
        warn_of_other_samplers(file.metadata, self.name)
        return file

    @functools.cached_property
    def _config_fields(self) -> dict[str, Any]:
        if self.folder == self.location:
            return config_fields(self._file, self.name)
        return fit_config(self.read_json("config.json"), self._file)

    def _fit(self) -> KeyMap:
        if self.folder != self.location:
            check_config(self._stored_config(), self._file, self.name, self.hf_overrides)
        return fit_gguf(self._meta_model, self._file, self._config_fields)

    def _eos_token_ids(self, from_config: Any) -> set[int]:
        stated = () if "eos_token_id" in self.hf_overrides else end_token_ids(self._file.metadata)
        return super()._eos_token_ids(from_config) | {index for index in stated if index < self.vocab_size}

    def _stored_config(self) -> Any:
        with self._refusing("be loaded"):
            return transformers.AutoConfig.for_model(**copy.deepcopy(self._config_fields))
