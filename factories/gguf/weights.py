"""Maps a GGUF file's tensors to a model's, and undoes what llama.cpp's converter did to them."""

import re
from collections.abc import Callable
from typing import Any

import gguf
import torch

from autodeploy.core.errors import CheckpointError, summary
from autodeploy.factories.gguf.architectures import architecture_of
from autodeploy.factories.gguf.checkpoint import GgufCheckpoint
from autodeploy.factories.gguf.config import ROPE_TENSORS
from autodeploy.factories.keymap import KeyMap, Source, misfit, require_fit, tied_groups
from autodeploy.kernels.weight_format import WeightFormat

_PARAMETER = re.compile(r"(?P<module>.*?)(?:[._](?P<kind>weight|bias))?")
_QKV = re.compile(r".*\.(?P<part>[qkv])_proj\.(weight|bias)")


class GgufWeights:
    """The file's tensors under the model's names. `config` has the fields of its config.json."""

    def __init__(self, checkpoint: GgufCheckpoint, config: dict[str, Any], sources: dict[str, Source]) -> None:
        self._checkpoint = checkpoint
        self._architecture = architecture_of(checkpoint.metadata, str(checkpoint.files[0]))
        self._sources = sources
        heads = config.get("num_attention_heads") or checkpoint.metadata[_key(checkpoint, "attention.head_count")]
        kv_heads = config.get("num_key_value_heads") or heads
        self._heads = {"q": heads, "k": kv_heads, "v": kv_heads}

    def format(self, name: str) -> WeightFormat:
        return self._checkpoint.format_of(self._sources[name].keys)

    def read(self, name: str) -> torch.Tensor:
        return self.restored(name, self._checkpoint.read)

    def restored(self, name: str, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        keys = self._sources[name].keys
        tensor = read(keys[0])
        if len(keys) == 2:  # The experts' gate and up projections.
            dim = 2 if self._architecture.interleaves_gate_up else 1
            tensor = torch.stack([tensor, read(keys[1])], dim).flatten(1, 2)
        if self._architecture.interleaves_gate_up and tensor.ndim == 3:
            return tensor.transpose(1, 2)
        if self._architecture.adds_one_to_norms and name.endswith("norm.weight"):
            return tensor.float() - 1
        if not (projection := _QKV.fullmatch(name)):
            return tensor
        part = projection["part"]
        if ".attn_qkv." in keys[0]:
            head_dim = len(tensor) // sum(self._heads.values())
            tensor = tensor.split([heads * head_dim for heads in self._heads.values()])["qkv".index(part)]
        if self._architecture.interleaves_heads and part != "v":
            return tensor.unflatten(0, (self._heads[part], -1, 2)).transpose(1, 2).flatten(0, 2)
        return tensor


def _key(checkpoint: GgufCheckpoint, name: str) -> str:
    return f"{checkpoint.metadata['general.architecture']}.{name}"


def _stored_keys(name: str, names: gguf.TensorNameMap, checkpoint: GgufCheckpoint) -> list[str] | None:
    """The tensors in the file that one of the model's is made of."""
    parameter = _PARAMETER.fullmatch(name)
    assert parameter
    module = parameter["module"]
    parent, _, last = module.rpartition(".")
    layouts = [[names.get_name(module)]]
    if last == "gate_up_proj":
        layouts.append([names.get_name(f"{parent}.{part}_proj") for part in ("gate", "up")])
    if _QKV.fullmatch(name):
        layouts.append([f"{names.get_name(f'{parent}.q_proj')}kv"])  # From attn_q to attn_qkv.
    for stored in layouts:
        keys = [f"{own}.{parameter['kind'] or 'weight'}" for own in stored]
        if all(key in checkpoint.entries for key in keys):
            return keys
    return None


def fit_gguf(model: Any, checkpoint: GgufCheckpoint, config: dict[str, Any]) -> KeyMap:
    """Builds the key map. Raises unless the file has exactly the model's tensors, in the right shapes."""
    stated = checkpoint.metadata["general.architecture"]
    architecture = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == stated)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    expected = model.state_dict()
    sources = {name: Source(keys) for name in expected if (keys := _stored_keys(name, names, checkpoint))}
    weights = GgufWeights(checkpoint, config, sources)
    misfits = []
    for name, source in sources.items():
        try:
            misfits += misfit(source.keys[0], weights.restored(name, checkpoint.meta_tensor), expected[name])
        except (RuntimeError, IndexError) as error:
            raise CheckpointError(f"{' and '.join(source.keys)} cannot make {name}: {summary(error)}") from error
    groups = tied_groups(model)
    missing = [group[0] for group in groups if group[0] not in sources]
    used = {key for group in groups if group[0] in sources for key in sources[group[0]].keys}
    require_fit(model, checkpoint, missing, list(checkpoint.entries.keys() - used - {*ROPE_TENSORS}), misfits)
    return KeyMap(sources, groups)
