"""Weight sources: a checkpoint under the model's names, or random values."""

import copy
import functools
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from autodeploy.core.errors import CheckpointError, summary
from autodeploy.factories.checkpoint import Checkpoint

# Constants that older versions of transformers saved, and that models now compute.
_STALE_BUFFERS = r"(^|\.)(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(bias|masked_bias))$"


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:5]) + (f" and {len(ordered) - 5} more" if len(ordered) > 5 else "")


def tied_groups(model: torch.nn.Module) -> list[list[str]]:
    """The names of each distinct stored tensor. The first name of a group stands for it in graphs."""
    groups = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups[id(tensor)].append(name)
    return list(groups.values())


class MappedWeights:
    """A checkpoint seen through transformers' key conversions. Building it proves that the two fit exactly."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint = model, checkpoint
        self._readers: dict[str, Callable[[], torch.Tensor]] = {}
        self._stored: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        expected = model.state_dict()
        unexpected = self._map_keys(expected)
        missing = self._resolve_ties()

        problems = [
            f"{kind}: {_listed(names)}" for kind, names in (("missing", missing), ("unexpected", unexpected)) if names
        ]
        misfits = [
            f"{name} is {list(shape)} {dtype} but should be {list(expected[name].shape)}"
            + (" and floating-point" if expected[name].is_floating_point() > dtype.is_floating_point else "")
            for name, (shape, dtype) in self._stored.items()
            if shape != expected[name].shape or expected[name].is_floating_point() > dtype.is_floating_point
        ]
        if misfits:
            problems.append(f"wrong shape or type: {_listed(misfits)}")
        if problems:
            raise CheckpointError(
                f"The tensors in {checkpoint.files[0].parent} do not fit the {type(model).__name__} that its "
                f"config.json describes; {'; '.join(problems)}. Check that config and weights belong together."
            )

    def dtype(self, name: str) -> torch.dtype:
        return self._stored[name][1]

    def read(self, name: str) -> torch.Tensor:
        return self._readers[name]()

    def _map_keys(self, expected: dict[str, torch.Tensor]) -> list[str]:
        """Finds each key's place in the model, and returns the keys that have none."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        rules = get_model_conversion_mapping(self._model)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        ignored = [_STALE_BUFFERS, *(self._model._keys_to_ignore_on_load_unexpected or ())]
        unexpected, parts = [], defaultdict(list)
        for key in sorted(self._checkpoint.entries, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, self._model.base_model_prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            if name not in expected or name in self._readers:
                if name in expected or not any(re.search(rule, name) for rule in ignored):
                    unexpected.append(key)
            elif pattern is None:
                self._stored[name] = self._checkpoint.entries[key][1:]
                self._readers[name] = functools.partial(self._checkpoint.read, key)
            else:
                parts[name].append((key, pattern))
        for name, sources in parts.items():
            [converter, *_] = [rule for rule in converters if sources[0][1] in rule.source_patterns]
            self._add_converted(name, converter, sources)
        return unexpected

    def _add_converted(self, name: str, converter: Any, sources: list[tuple[str, str]]) -> None:
        """Adds tensors that are split from or stacked out of stored ones, such as a layer's experts."""

        def convert(read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
            rule = copy.deepcopy(converter)
            for key, pattern in sources:
                rule.add_tensor(name, key, pattern, functools.partial(read, key))
            results = rule.convert(name, model=self._model, config=self._model.config)
            return {target: value[0] if isinstance(value, list) else value for target, value in results.items()}

        def outline(key: str) -> torch.Tensor:
            entry = self._checkpoint.entries[key]
            return torch.empty(entry.shape, dtype=entry.dtype, device="meta")

        try:
            outlines = convert(outline)
        except Exception as error:
            keys = _listed(key for key, _ in sources)
            raise CheckpointError(f"{keys} do not combine into {name}: {summary(error)}") from error
        for target, tensor in outlines.items():
            self._stored[target] = tuple(tensor.shape), tensor.dtype
            self._readers[target] = functools.partial(lambda target: convert(self._checkpoint.read)[target], target)

    def _resolve_ties(self) -> list[str]:
        """Lets any stored member of a tied group stand for the others, and returns the names still missing."""
        missing = []
        for group in tied_groups(self._model):
            stored = [name for name in group if name in self._stored]
            if not stored:
                missing.append(group[0])
                continue
            for name in stored[1:]:
                if not torch.equal(self.read(name), self.read(stored[0])):  # As in transformers, the tensors win.
                    owner, _, attribute = name.rpartition(".")
                    own = torch.nn.Parameter(torch.empty_like(self._model.get_parameter(name)))
                    setattr(self._model.get_submodule(owner), attribute, own)
            for name in group:
                self._stored.setdefault(name, self._stored[stored[0]])
                self._readers.setdefault(name, self._readers[stored[0]])
        return missing


class RandomWeights:
    """For `skip_loading_weights`: values that depend only on a tensor's name, so every read agrees."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        self._outlines, self._dtype = model.state_dict(), dtype

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype if self._outlines[name].is_floating_point() else self._outlines[name].dtype

    def read(self, name: str) -> torch.Tensor:
        shape = self._outlines[name].shape
        if not self._outlines[name].is_floating_point():
            return torch.zeros(shape, dtype=self.dtype(name))
        is_norm_scale = len(shape) == 1 and name.endswith("weight")
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape).normal_(float(is_norm_scale), 0.02, generator=generator).to(self._dtype)
