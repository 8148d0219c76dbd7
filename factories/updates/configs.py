"""Tells the differences between two configs that change a model's arithmetic from those that a trainer leaves."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autodeploy.base.errors import CheckpointError

# Labels, types, tokens that only generation reads, and what serves training alone. Formats are checked by tensor.
# A router's jitter and `initializer_range` are not among them, since some models compute with those in eval mode.
_HARMLESS = re.compile(
    r"_.*|.*_version|name_or_path|architectures|auto_map|(torch_)?dtype|transformers_weights"
    r"|(quantization|compression)_config|id2label|label2id|problem_type|task_specific_params|tokenizer_class"
    r"|(bos|eos|pad|sep|decoder_start)_token_id|use_cache|cache_implementation|return_dict"
    r"|output_(attentions|hidden_states|router_logits)|gradient_checkpointing|chunk_size_feed_forward"
    r"|.*(dropout|pdrop|layerdrop|loss).*"
)


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if _HARMLESS.fullmatch(name) or value is None:
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _comparable(fields: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_flattened(json.loads(json.dumps(fields, default=str))))


def differences(new: Mapping[str, Any], own: Sequence[Mapping[str, Any]]) -> dict[str, tuple[Any, Any]]:
    """The fields in which `new` fits none of the ways to write the engine's config, with the last one's value."""
    given, *known = map(_comparable, (new, *own))
    names = (name for name in given | known[-1] if all(given.get(name) != fields.get(name) for fields in known))
    return {name: (given.get(name), known[-1].get(name)) for name in names}


def refuse_differences(name: str, model_name: str, differing: Mapping[str, tuple[Any, Any]]) -> None:
    if differing:
        shown = [f"{field} is {new!r:.60}, not {own!r:.60}" for field, (new, own) in list(differing.items())[:3]]
        raise CheckpointError(
            f"The config of {name} is not that of {model_name}: {'; '.join(shown)}. Only a new engine can run it"
        )
