"""Fits a PEFT LoRA adapter's tensors to a model, strictly, and gives the weights of the two together."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from autodeploy.base.errors import CheckpointError, UnsupportedModelError
from autodeploy.base.opened_files import OpenedFiles
from autodeploy.base.threads import one_thread
from autodeploy.factories.checkpoint.keymap import listed, misfit, names_of
from autodeploy.factories.checkpoint.load_report import LoadReport, ReportingWeights
from autodeploy.factories.checkpoint.lora.branch import DOWN, MAGNITUDE, UP, Branch, as_linear, attach, kind_of
from autodeploy.factories.checkpoint.lora.config import LoraConfig
from autodeploy.factories.checkpoint.lora.factors import read_factors, require_finite, with_digest
from autodeploy.factories.checkpoint.model_files import describing_files
from autodeploy.factories.checkpoint.reader import Checkpoint
from autodeploy.factories.checkpoint.weight_files import ADAPTER_CONFIG, ADAPTER_NAMES
from autodeploy.kernels.adapter_weights import AdapterWeights
from autodeploy.kernels.weight_format import WeightFormat

_PREFIX = "base_model.model."
_BRANCH_KEY = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<part>A|B|magnitude_vector)(\.weight)?")
_IN_WRAPPER = re.compile(r"\.(modules_to_save|original_module)\.")


class AdapterMap(NamedTuple):
    """What an adapter does to a model, under the model's names."""

    branches: dict[str, Branch]  # By module.
    replaced: dict[str, str]  # The key of each tensor that it replaces whole.
    groups: list[list[str]]  # As in `KeyMap`, with the branches' weights.
    vocab_size: int | None  # If it resizes the embeddings.

    @classmethod
    def from_json(cls, stored: list[Any]) -> "AdapterMap":
        branches, *rest = stored
        return cls({module: Branch(*branch) for module, branch in branches.items()}, *rest)


def is_adapter(location: Path) -> bool:
    return (location / ADAPTER_CONFIG).is_file()


def without_prefix(key: str) -> str:
    return key.removeprefix(_PREFIX)


def stored_layer(key: str) -> str | None:
    """The adapter's name for the layer whose branch a tensor belongs to. `None` for one that replaces a weight."""
    found = _BRANCH_KEY.fullmatch(without_prefix(key))
    return found["module"] if found else None


class Adapter:
    """An adapter's folder, which the user called `name`."""

    def __init__(self, folder: Path, name: str) -> None:
        if not is_adapter(folder):
            raise FileNotFoundError(f"{name} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter")
        self.folder = folder
        self.name = name
        weights = [folder / file for file in ADAPTER_NAMES if (folder / file).exists()][:1]
        self.opened = OpenedFiles([*describing_files(folder, code=False), *weights])
        with self.opened.reading():
            self.config = LoraConfig.read(folder / ADAPTER_CONFIG)
            if not weights:
                raise FileNotFoundError(f"{folder} has no adapter weights: expected {' or '.join(ADAPTER_NAMES)}")
            self.checkpoint = Checkpoint(folder, weights)
        if twice := [key for key in self.checkpoint.entries if _PREFIX + key in self.checkpoint.entries]:
            raise CheckpointError(f"The adapter {name} has {listed(twice)} both with and without {_PREFIX!r}")

    def cache_key(self) -> list[Any]:
        return [self.config.fields, [self.opened.stamps[file] for file in self.checkpoint.files]]

    def spare_keys(self) -> set[str]:
        """Beside a resized layer in `modules_to_save`, PEFT saves both halves of its wrapper, and runs neither."""
        stored = self.checkpoint.entries
        return {key for key in stored if _IN_WRAPPER.search(key) and _IN_WRAPPER.sub(".", key) in stored}

    def fit(self, model: Any, groups: list[list[str]], known: Mapping[str, str] | None = None) -> AdapterMap:
        """`model` is the base on the meta device, and `groups` are its tied tensors.

        `known` is what `names_of` has given for some keys, which spares matching those again.
        """
        branch_keys: dict[str, dict[str, str]] = defaultdict(dict)
        whole_keys = {}
        spare = self.spare_keys()
        for key in (key for key in self.checkpoint.entries if key not in spare):
            if found := _BRANCH_KEY.fullmatch(without_prefix(key)):
                branch_keys[found["module"]][found["part"]] = key
            else:
                whole_keys[without_prefix(key).replace(".base_layer.", ".")] = key
        changed = {*whole_keys, *(f"{module}.weight" for module in branch_keys)}
        names = {key: known[key] for key in changed} if known and changed <= known.keys() else names_of(model, changed)
        self._check_coverage(model, names, changed)

        replaced, groups = self._untie({names[stored]: key for stored, key in whole_keys.items()}, groups)
        vocab_size = self._vocab_size(model, replaced)
        expected = model.state_dict() | _resized(model, vocab_size)
        misfits = []
        for name, key in replaced.items():
            misfits += misfit(key, self.checkpoint.meta_tensor(key), expected[name])
        misfits += [f"{name} is not resized with the rest" for name in _resized(model, vocab_size).keys() - replaced]
        branches = {}
        for stored, keys in branch_keys.items():
            module = names[f"{stored}.weight"].removesuffix(".weight")
            branch = branches[module] = self._branch(stored, keys, model.get_submodule(module))
            misfits += self._branch_misfits(branch, self.config.rank(stored), expected[f"{module}.weight"])
            groups += [[f"{module}.{name}"] for name in (DOWN, UP, *[MAGNITUDE] * self.config.uses_dora)]
        if misfits:
            raise self._mismatch(f"misshapen tensors: {listed(misfits)}")
        return AdapterMap(branches, replaced, groups, vocab_size)

    def rank_of(self, branch: Branch) -> int:
        return self.checkpoint.entries[branch.down].shape[0]

    def in_memory(self, branches: Mapping[str, Branch]) -> AdapterWeights:
        """A copy of these branches, which no longer needs the files."""
        stored = self.checkpoint.read_all()
        with one_thread():  # An engine may be using the other cores.
            layers = {module: read_factors(branch, stored.get) for module, branch in branches.items()}
        require_finite(loaded := with_digest(self.name, layers))
        return loaded

    def attach(self, model: Any, fitted: AdapterMap, *, runs_branches: bool) -> None:
        """Changes a base model on the meta device into the adapted one."""
        for name, meta_tensor in _resized(model, fitted.vocab_size).items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(meta_tensor))
        if fitted.vocab_size:
            model.config.get_text_config().vocab_size = fitted.vocab_size
        for module, branch in fitted.branches.items():
            attach(model.get_submodule(module), branch, self.rank_of(branch), runs=runs_branches)

    def _mismatch(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self.name} does not fit its base model; {problem}. Check that the two belong together."
        )

    def _check_coverage(self, model: Any, names: dict[str, str], stored: set[str]) -> None:
        if not stored:
            raise CheckpointError(f"{self.checkpoint.files[0]} holds no tensors")
        if unplaced := {name for name in stored if name not in names}:
            if any(".experts." in name for name in unplaced):
                raise UnsupportedModelError(
                    f"The adapter {self.name} adapts experts, such as {min(unplaced)}, which is not supported. "
                    "Merge it into its base with PEFT, and give the merged model"
                )
            raise self._mismatch(f"the model has no {listed(unplaced)}")
        modules = [path for path, module in model.named_modules() if path.endswith(tuple(self.config.modules_to_save))]
        wanted = {f"{path}.{name}" for path in modules for name, _ in model.get_submodule(path).named_parameters()}
        if missing := wanted - set(names.values()):
            raise self._mismatch(f"modules_to_save names tensors that it lacks: {listed(missing)}")

    def _untie(self, stored: dict[str, str], groups: list[list[str]]) -> tuple[dict[str, str], list[list[str]]]:
        """The key for each replaced tensor, and the tensors that are still tied."""
        replaced = dict(stored)
        parts = []
        for group in groups:
            shared = [name for name in group if name in stored and not self.config.has_own_copy(name)]
            if shared:
                replaced |= {name: stored[shared[0]] for name in group if name not in stored}
            remaining = list(group)
            while remaining:
                parts.append([name for name in remaining if self._are_equal(*map(replaced.get, (remaining[0], name)))])
                remaining = [name for name in remaining if name not in parts[-1]]
        return replaced, parts

    def _are_equal(self, first: str | None, second: str | None) -> bool:
        if first is None or second is None or first == second:
            return first == second
        return torch.equal(self.checkpoint.read(first), self.checkpoint.read(second))

    def _vocab_size(self, model: Any, replaced: dict[str, str]) -> int | None:
        embedding = model.get_input_embeddings()
        path = next(path for path, module in model.named_modules() if module is embedding)
        if (key := replaced.get(f"{path}.weight")) is None:
            return None
        shape = self.checkpoint.entries[key].shape
        return shape[0] if shape and shape[0] != len(embedding.weight) else None

    def _branch(self, stored: str, keys: dict[str, str], layer: torch.nn.Module) -> Branch:
        wanted = {"A", "B", "magnitude_vector"} if self.config.uses_dora else {"A", "B"}
        if keys.keys() != wanted:
            found, needed = (", ".join(f"lora_{part}" for part in sorted(parts)) for parts in (keys, wanted))
            raise CheckpointError(f"The adapter {self.name} has {found} for {stored}, and its config needs {needed}")
        if (kind := kind_of(layer)) is None:
            raise UnsupportedModelError(
                f"The adapter {self.name} adapts {stored}, a {type(layer).__name__}. Only linear layers and "
                "embeddings are supported"
            )
        return Branch(kind, self.config.scaling(stored), keys["A"], keys["B"], keys.get("magnitude_vector"))

    def _branch_misfits(self, branch: Branch, rank: int, weight: torch.Tensor) -> list[str]:
        outputs, inputs = as_linear(weight, branch.kind).shape
        shapes: dict[str, tuple[int, ...]] = {branch.down: (rank, inputs), branch.up: (outputs, rank)}
        if branch.magnitude:
            shapes[branch.magnitude] = (outputs,)
        stored = self.checkpoint.meta_tensor
        return [fault for key, shape in shapes.items() for fault in misfit(key, stored(key), weight.new_empty(shape))]


def _resized(model: Any, vocab_size: int | None) -> dict[str, torch.Tensor]:
    """The tensors that have a row for each token, on the meta device, at another size of the vocabulary."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings()) if vocab_size else ()
    return {
        f"{path}.{name}": tensor.new_empty(vocab_size, *tensor.shape[1:])
        for path, module in model.named_modules()
        if module in layers
        for name, tensor in module.named_parameters(recurse=False)
    }


class AdaptedWeights:
    """A `WeightSource` with the base's weights, those that the adapter replaces, and those of its branches."""

    def __init__(
        self, base: ReportingWeights, base_groups: list[list[str]], adapter: Adapter, fitted: AdapterMap
    ) -> None:
        self._base = base
        self._base_names = {name: group[0] for group in base_groups for name in group}
        self._checkpoint = adapter.checkpoint
        self._spare_keys = sorted(adapter.spare_keys())
        self._keys = dict(fitted.replaced)
        for module, branch in fitted.branches.items():
            self._keys |= {
                f"{module}.{name}": key for name, key in zip((DOWN, UP, MAGNITUDE), branch.keys, strict=False)
            }

    def format(self, name: str) -> WeightFormat:
        if name in self._keys:
            return self._checkpoint.format_of([self._keys[name]])
        return self._base.format(self._base_names[name])

    def cache_scales(self, name: str, heads: int) -> torch.Tensor | None:
        return self._base.cache_scales(self._base_names[name], heads) if name in self._base_names else None

    def report(self) -> LoadReport:
        base = self._base.report()
        kept = {name: keys for name, keys in base.sources.items() if name not in self._keys}
        replaced = [key for name, keys in base.sources.items() if name in self._keys for key in keys]
        stored_keys = {name: [key] for name, key in self._keys.items()}
        return LoadReport(kept | stored_keys, ignored=base.ignored + replaced + self._spare_keys, random=base.random)

    def read(self, name: str) -> torch.Tensor:
        if name in self._keys:
            return self._checkpoint.read(self._keys[name])
        return self._base.read(self._base_names[name])
