"""The sampling settings that a checkpoint recommends, or that its user puts in their place."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from autodeploy.base.errors import CheckpointError, warn_caller
from autodeploy.base.json_files import read_json_object
from autodeploy.base.log import logger
from autodeploy.base.validation import check_choice, check_names, without_none
from autodeploy.core.sampling import SamplingParams

OF_THE_MODEL, NONE = "auto", "vllm"
_FILE = "generation_config.json"
_FOR_SAMPLING = "temperature", "top_p", "top_k", "min_p"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_APPLIED = *_FOR_SAMPLING, *_PENALTIES, "max_new_tokens", "do_sample"
# The factory reads the end tokens. The rest are about the file, or transformers' speed and outputs, or count only in
# a beam search, which `num_beams` asks for.
_HARMLESS = {
    *("eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("transformers_version", "_from_model_config", "_commit_hash", "chat_format", "trust_remote_code"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "renormalize_logits", "remove_invalid_values"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size", "is_assistant"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),
}
# Any other key asks for nothing if it is null, false, 0 or empty, and these also if they are 1.
_OFF_AT_ONE = "num_beams", "num_return_sequences", "typical_p", "encoder_repetition_penalty", "guidance_scale"


def _checked_params(fields: Mapping[str, Any]) -> SamplingParams:
    """With all the applied fields, even if `do_sample` is false."""
    check_choice("do_sample", fields.get("do_sample"), (True, False, None))
    given: dict[str, Any] = {name: fields.get(name) for name in (*_FOR_SAMPLING, *_PENALTIES)}
    try:
        return SamplingParams(max_tokens=fields.get("max_new_tokens"), **given)
    except ValueError as error:
        raise ValueError(str(error).replace("max_tokens", "max_new_tokens")) from None


def check_override(fields: Mapping[str, Any]) -> None:
    check_names(fields, _APPLIED, "override_generation_config")
    try:
        _checked_params(fields)
    except ValueError as error:
        raise ValueError(f"in override_generation_config, {error}") from None


def _read(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise FileNotFoundError(
            f"generation_config must be {OF_THE_MODEL!r}, {NONE!r} or a folder with a {_FILE}, and there is no {file}"
        )
    return read_json_object(file)


@dataclass(frozen=True)
class GenerationConfig:
    """`fields` are those of a generation_config.json. A checkpoint's are not checked before they are needed."""

    fields: Mapping[str, Any]
    origin: str
    token_limit: int | None = None  # As in vLLM, a `max_new_tokens` of the user's own is more than a default.

    @classmethod
    def chosen(
        cls, source: str | os.PathLike[str], of_the_model: Mapping[str, Any], override: Mapping[str, Any] | None
    ) -> Self:
        """`source` and `override` are the options `generation_config` and `override_generation_config`."""
        stated: dict[str, Any] = {}
        overridden = without_none(override or {})
        origins = ["override_generation_config"] if overridden else []
        if source == OF_THE_MODEL:
            stated = without_none(of_the_model)
            origins.insert(0, f"the model's {_FILE}")
        elif source != NONE:
            stated = without_none(_read(file := Path(source) / _FILE))
            origins.insert(0, str(file))
        if overridden.keys() & _FOR_SAMPLING:
            stated.pop("do_sample", None)
        fields = stated | overridden
        limits = overridden if source == OF_THE_MODEL else fields
        return cls(fields, " and ".join(origins), limits.get("max_new_tokens"))

    @property
    def max_tokens(self) -> int | None:
        return self.fields.get("max_new_tokens")

    def check(self) -> None:
        try:
            _checked_params(self.fields)
        except ValueError as error:
            raise CheckpointError(f"in {self.origin}, {error}. generation_config={NONE!r} leaves that unread") from None

    def defaults(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """The sampling fields and penalties that a request has left out, or has as `None`.

        Without `do_sample`, the answer is greedy unless the request has a sampling field of its own.
        """
        asked = without_none(asked)
        fields = self.fields
        if fields.get("do_sample") is False and not asked.keys() & _FOR_SAMPLING:
            fields = {name: fields[name] for name in _PENALTIES if name in fields} | {"temperature": 0.0}
        return {name: fields[name] for name in (*_FOR_SAMPLING, *_PENALTIES) if name in fields and name not in asked}

    def params(self, max_seq_len: int) -> SamplingParams:
        """What it leaves out keeps `SamplingParams`' default."""
        self.check()
        if note := self._note_on_unapplied(max_seq_len):
            warn_caller(note)
        given = self.defaults({}) | without_none({"max_tokens": self.max_tokens})
        if self.fields.get("do_sample"):
            given.setdefault("temperature", 1.0)
        elif self.fields.get("do_sample") is False:
            del given["temperature"]
        return SamplingParams(**given)

    def log(self, max_seq_len: int) -> None:
        """Tells a server's operator what its requests get."""
        if applied := self.defaults({}) | without_none({"max_new_tokens": self.max_tokens}):
            shown = ", ".join(f"{name}={value}" for name, value in applied.items())
            logger.info("Sampling defaults, from %s: %s", self.origin, shown)
        if self.token_limit:
            logger.info("No answer is longer than that max_new_tokens, whatever its request asks for")
        if note := self._note_on_unapplied(max_seq_len):
            logger.warning("%s", note)

    def _note_on_unapplied(self, max_seq_len: int) -> str | None:
        def asks_for_more(name: str, value: Any) -> bool:
            if name == "max_length":  # Transformers reads it only without max_new_tokens.
                return self.max_tokens is None and not (isinstance(value, int) and value >= max_seq_len)
            if name.endswith("_token_id"):  # There, 0 is a token.
                return name not in _HARMLESS
            return bool(value) and name not in (*_APPLIED, *_HARMLESS) and not (name in _OFF_AT_ONE and value == 1)

        unapplied = [f"{name}={value!r:.80}" for name, value in self.fields.items() if asks_for_more(name, value)]
        return f"These settings of {self.origin} are not applied: {', '.join(unapplied)}" if unapplied else None
