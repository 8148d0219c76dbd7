"""Maps a checkpoint's keys to a model's tensors through transformers' conversion rules, with strict checking."""

import copy
import functools
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from autodeploy.base import private_transformers
from autodeploy.base.errors import CheckpointError, summary
from autodeploy.base.log import logger
from autodeploy.factories.checkpoint.expert_rules import expert_rules
from autodeploy.factories.checkpoint.extra_tensors import harmless_extras
from autodeploy.factories.checkpoint.reader import Checkpoint

# What trainers and older versions of transformers saved, and models now compute: rotary tables, positions and masks.
# `_extra_state` is the bookkeeping of Transformer Engine's layers.
STALE_BUFFERS = (
    r"(^|\.)((original_)?inv_freq|_?(cos|sin)_cached|freqs_cis|position_ids|causal_mask|_extra_state"
    r"|(attn|attention)\.(bias|masked_bias))$"
)

_RULES: "weakref.WeakKeyDictionary[Any, tuple[list[Any], list[Any]]]" = weakref.WeakKeyDictionary()


class Source(NamedTuple):
    """The checkpoint keys that one of a model's tensors is loaded from.

    Usually that is one key. A tensor that a rule splits from or stacks out of stored ones, such as a layer's experts,
    also has the pattern that each key matched, and the name under which the rule is applied.
    """

    keys: list[str]
    patterns: list[str] | None = None
    applied_as: str = ""


class KeyMap(NamedTuple):
    """The source of each of a model's tensors, and which of them are tied.

    `groups` lists the names of each distinct tensor. Graphs use the first name of a group.
    """

    sources: dict[str, Source]
    groups: list[list[str]]


class Remapping(NamedTuple):
    """A key map for display. `names` gives each stored key's name in the model, or `None` if it is not loaded."""

    rules: list[tuple[str, str]]
    names: dict[str, str | None]
    tied: list[list[str]]


def tied_groups(model: torch.nn.Module) -> list[list[str]]:
    """The names of each distinct tensor of the model. Tied weights share a group."""
    groups = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups[id(tensor)].append(name)
    return list(groups.values())


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:5]) + (f" and {len(ordered) - 5} more" if len(ordered) > 5 else "")


def _rules(model: Any) -> tuple[list[Any], list[Any]]:
    """The conversion rules that only rename, and those that also change tensors. Transformers' come first."""
    if model not in _RULES:
        _RULES[model] = _find_rules(model)
    return _RULES[model]


def _find_rules(model: Any) -> tuple[list[Any], list[Any]]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    rules = getattr(model, "conversion_rules", None) or get_model_conversion_mapping(model)  # An MTP head has its own.
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    return [rule for rule in rules if not isinstance(rule, WeightConverter)], converters + expert_rules(model)


def rule_of(model: Any, source: Source) -> Any:
    """The converter of a source that has patterns."""
    return next(rule for rule in _rules(model)[1] if (source.patterns or [])[0] in rule.source_patterns)


def convert(model: Any, source: Source, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
    """Applies a source's rule, and returns every tensor that it yields."""
    patterns = source.patterns or []
    rule = copy.deepcopy(rule_of(model, source))
    for key, pattern in zip(source.keys, patterns, strict=True):
        rule.add_tensor(source.applied_as, key, pattern, functools.partial(read, key))
    try:
        results = rule.convert(source.applied_as, model=model, config=model.config)
    except (RuntimeError, KeyError, IndexError) as error:
        raise CheckpointError(f"{listed(source.keys)} do not make {source.applied_as}: {summary(error)}") from error
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def match_keys(model: Any, stored: Iterable[str]) -> tuple[dict[str, Source], list[str]]:
    """Returns the sources, each under the first name that it yields, and the keys that the model does not expect."""
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    expected = model.state_dict()
    rules = _rules(model)
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)} - expected.keys()
    ignored = [STALE_BUFFERS, *private_transformers.ignored_keys(model)]
    sources: dict[str, Source] = {}
    unexpected = []
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, *rules, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name = key
            pattern = None
        keys, patterns, _ = sources.get(name, Source([], []))
        if name not in expected:
            if name not in computed and not any(re.search(rule, name) for rule in ignored):
                unexpected.append(key)
        elif pattern is not None and patterns is not None:
            sources[name] = Source([*keys, key], [*patterns, pattern], name)
        elif keys:  # A second key for the same tensor.
            unexpected.append(key)
        else:
            sources[name] = Source([key])
    return sources, unexpected


def _untie(group: list[str], sources: dict[str, Source], checkpoint: Checkpoint) -> list[list[str]]:
    """Unties a stored tensor that differs from the one it should be tied to, as transformers does."""
    first, *others = [name for name in group if name in sources]
    untied = [name for name in others if not torch.equal(*(checkpoint.read(sources[n].keys[0]) for n in (first, name)))]
    return [[first, *(name for name in group if name not in (first, *untied))], *([name] for name in untied)]


def misfit(name: str, found: torch.Tensor, expected: torch.Tensor) -> list[str]:
    """Describes a stored tensor's shape or dtype mismatch; empty if there is none."""
    if found.shape != expected.shape:
        return [f"{name} has shape {list(found.shape)}, not {list(expected.shape)}"]
    if expected.is_floating_point() and not found.is_floating_point():
        return [f"{name} is {found.dtype}, not floating-point"]
    if expected.is_floating_point() and found.itemsize == 1:
        return [f"{name} is {found.dtype}, and no quantization_config gives its scales"]
    return []


def require_fit(
    model: Any, checkpoint: Checkpoint, missing: list[str], unexpected: list[str], misfits: list[str]
) -> None:
    """Raises a `CheckpointError` that lists the missing, unexpected and misshapen tensors, if there are any."""
    unexpected = [key for key in unexpected if not checkpoint.is_filler(key)]
    kinds = {"missing tensors": missing, "unexpected tensors": unexpected, "misshapen tensors": misfits}
    if problems := [f"{kind}: {listed(names)}" for kind, names in kinds.items() if names]:
        raise CheckpointError(
            f"The checkpoint in {checkpoint.location} does not fit the {type(model).__name__} that its "
            f"config describes; {'; '.join(problems)}. Check that config and weights belong together."
        )


def names_of(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """The model's name for each key that it takes as it is. Keys that a rule would convert are left out."""
    return {source.keys[0]: name for name, source in match_keys(model, keys)[0].items() if source.patterns is None}


def find_sources(
    model: Any, checkpoint: Checkpoint, keys: Iterable[str]
) -> tuple[dict[str, Source], list[str], list[str]]:
    """The source of each tensor that these keys make, the keys that have no place, and what is misshapen."""
    placed, unexpected = match_keys(model, keys)
    sources, misfits = fitted_sources(model, checkpoint, placed)
    return sources, unexpected, misfits


def fitted_sources(
    model: Any, checkpoint: Checkpoint, placed: Mapping[str, Source]
) -> tuple[dict[str, Source], list[str]]:
    """Takes what `match_keys` has placed. Returns a source for every name that it yields, and what is misshapen."""
    expected = model.state_dict()
    sources = {}
    misfits = []
    for name, source in placed.items():
        plain = source.patterns is None
        meta_tensors = (
            {name: checkpoint.meta_tensor(source.keys[0])} if plain else convert(model, source, checkpoint.meta_tensor)
        )
        for target, found in meta_tensors.items():
            sources[target] = source
            misfits += misfit(target, found, expected[target])
    return sources, misfits


def renamed_sources(
    expected: Mapping[str, torch.Tensor], checkpoint: Checkpoint, rename: Callable[[str], str | None]
) -> tuple[dict[str, Source], list[str], list[str]]:
    """As `find_sources`, for a module that is not transformers'. A key that `rename` gives no name is passed over."""
    sources, unexpected, misfits = {}, [], []
    for key in checkpoint.entries:
        if (name := rename(key)) is None:
            continue
        if name in expected and name not in sources:
            sources[name] = Source([key])
            misfits += misfit(key, checkpoint.meta_tensor(key), expected[name])
        else:
            unexpected.append(key)
    return sources, unexpected, misfits


def fit(model: Any, checkpoint: Checkpoint, *, is_cut: bool = False, mtp_keys: Iterable[str] = ()) -> KeyMap:
    """Builds the key map. Raises unless the checkpoint has all the model's tensors in their shapes, and no other that
    could change the result. `is_cut` says that the user has asked for fewer layers than it has."""
    sources, unexpected, misfits = find_sources(model, checkpoint, checkpoint.entries.keys() - set(mtp_keys))
    if harmless := set(harmless_extras(model, unexpected, checkpoint.entries, is_cut=is_cut)):
        logger.warning("These tensors are no part of the language model, and are not loaded: %s", listed(harmless))
        unexpected = [key for key in unexpected if key not in harmless]
    groups = tied_groups(model)
    missing = [group[0] for group in groups if not any(name in sources for name in group)]
    require_fit(model, checkpoint, missing, unexpected, misfits)
    return KeyMap(sources, [part for group in groups for part in _untie(group, sources, checkpoint)])


def remapping(model: Any, keys: list[str]) -> Remapping:
    rules = [
        (", ".join(rule.source_patterns), ", ".join(rule.target_patterns)) for group in _rules(model) for rule in group
    ]
    placed = {key: name for name, source in match_keys(model, keys)[0].items() for key in source.keys}
    tied = [group for group in tied_groups(model) if len(group) > 1]
    return Remapping(rules, {key: placed.get(key) for key in keys}, tied)
