"""Three backends that compute a target's auxiliary hidden states and logits for a padded batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter

from autodeploy.base.ambient import compiling
from autodeploy.base.errors import UnsupportedModelError
from autodeploy.base.log import logger
from autodeploy.compiler.check import check_against_eager
from autodeploy.compiler.models import structure
from autodeploy.compiler.probe import probe_sequences
from autodeploy.compiler.recorder import Recorder
from autodeploy.core.config import EngineConfig, KvCacheConfig
from autodeploy.core.interfaces import LOGITS, WeightSource
from autodeploy.core.rope_range import RopeRange
from autodeploy.factories.target.causal_lm import CausalLMFactory, decoder_layers
from autodeploy.kernels import ops
from autodeploy.kernels.weight_format import WeightFormat
from autodeploy.runtime.distributed.group import join_launched
from autodeploy.runtime.gpu.device import Nccl
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.parallel.connect_ranks import connect_ranks
from autodeploy.transforms.pipeline import run_passes
from autodeploy.transforms.settings import Pipeline
from autodeploy.transforms.weights.load import load_weights

Backend = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps ids and a boolean mask, `[batch, tokens]`, to the hidden states and logits of the unmasked tokens, as rows."""


def _sequences(ids: Tensor, mask: Tensor) -> list[list[int]]:
    return [row[kept].tolist() for row, kept in zip(ids, mask, strict=True) if kept.any()]


class Eager:
    """The backend "hf": transformers' eager model, which is the reference."""

    def __init__(
        self, target: CausalLMFactory, layers: Sequence[int], dtype: torch.dtype, device: Any, size: int
    ) -> None:
        if size > 1:
            logger.warning("The backend 'hf' is the reference, so each of the %d ranks runs the whole target.", size)
        if target.is_quantized or target.location.is_file() or target.adapter:
            raise ValueError(
                f"backend='hf' loads through transformers, which needs other libraries for {target.name}, a quantised, "
                "GGUF or adapted model: pass backend='engine' or 'graph'"
            )
        _ = target.weights  # Refuses a checkpoint for which transformers would leave weights random.
        with target.opened.reading():
            self._model = target.auto_class.from_pretrained(
                target.folder, dtype=dtype, attn_implementation="eager", trust_remote_code=target.trust_remote_code
            ).to(device)
        self._rope_switches = target.rope_switches
        if (stack := decoder_layers(self._model)) is None:
            raise UnsupportedModelError(f"the layers of {target.name} do not form one list, so none can be captured")
        self._layers = [stack[layer] for layer in layers]

    def __call__(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        lengths = mask.sum(1).tolist()
        if len({RopeRange.around(length, self._rope_switches) for length in lengths if length}) <= 1:
            return self._run(ids, mask)
        # Transformers would give every row the RoPE frequencies of the longest.
        features, logits = zip(
            *(self._run(ids[[row]], mask[[row]]) for row, length in enumerate(lengths) if length), strict=True
        )
        return torch.cat(features), torch.cat(logits)

    def _run(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        # Hooks, since transformers' own `hidden_states` gives the last layer's only after the final norm.
        states: dict[torch.nn.Module, Tensor] = {}

        def keep(layer: torch.nn.Module, _: Any, output: Any) -> None:
            states[layer] = (output if isinstance(output, Tensor) else output[0]).clone()

        # Padding goes to the end, where it neither shifts positions nor takes up room in a window.
        order = (~mask).to(torch.int8).argsort(dim=1, stable=True)
        ids, mask = (x.gather(1, order)[:, : int(mask.sum(1).max())].to(self._model.device) for x in (ids, mask))
        hooks = [layer.register_forward_hook(keep) for layer in self._layers]
        try:
            logits = self._model(input_ids=ids * mask, use_cache=False).logits
        finally:
            for hook in hooks:
                hook.remove()
        return torch.cat([states[layer][mask] for layer in self._layers], dim=1), logits[mask]


class _Rounded(WeightSource):
    """A `WeightSource` that casts another's floating-point weights to `dtype`."""

    def __init__(self, weights: WeightSource, dtype: torch.dtype) -> None:
        self._weights = weights
        self._dtype = dtype

    def format(self, name: str) -> WeightFormat:
        return WeightFormat.of(self._dtype)

    def read(self, name: str) -> Tensor:
        tensor = self._weights.read(name)
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor


class _OnAten(Interpreter):
    """Runs a graph with each of our ops replaced by its PyTorch reference."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return ops.REFERENCES.get(target, target)(*args, **kwargs)


class Graph:
    """The backend "graph": the exported graph with its hidden states captured, run on ATen."""

    @compiling()
    def __init__(
        self, target: CausalLMFactory, layers: Sequence[int], dtype: torch.dtype, device: Any, size: int
    ) -> None:
        self._device = device
        self._ranks = join_launched(size) if size > 1 else None
        if size > 1 and not self._ranks:
            raise ValueError(
                f"backend='graph' needs a process for each of tp_size={size} ranks: start them with torchrun"
            )
        if self._ranks and device.type == "cuda":
            self._ranks.link(Nccl)
        context = Context(
            _Rounded(target.weights, dtype), None, tuple(layer + 1 for layer in layers), ranks=self._ranks
        )
        self._module, _ = structure(target.with_traced_branches(), context, Pipeline())
        probes = probe_sequences(target.vocab_size, target.max_positions)
        expected = target.eager_logits(probes, context.weights)
        run_passes([load_weights, connect_ranks], self._module, context, "target")
        self._module.to(device)
        actual = torch.stack([self._run(probe)["logits"].cpu() for probe in probes])
        check_against_eager(target.name, actual, expected)

    def __call__(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        sequences = _sequences(ids, mask)
        if self._ranks and any(other != sequences for other in self._ranks.exchange(sequences)):
            raise ValueError("The ranks were given different batches. They share one target, so give all the same")
        results = [self._run(sequence) for sequence in sequences]
        features = torch.cat([result["features"] for result in results])
        logits = torch.cat([result["logits"] for result in results])
        return features, logits

    def _run(self, sequence: list[int]) -> dict[str, Tensor]:
        rows = torch.arange(len(sequence), device=self._device)
        inputs = {"tokens": rows.new_tensor(sequence), "positions": rows, "logit_rows": rows}
        inputs["rope_lengths"] = torch.full_like(rows, len(sequence))
        return _OnAten(self._module).run(
            *(inputs[node.name] for node in self._module.graph.find_nodes(op="placeholder"))
        )


class Native:
    """The backend "engine": prefill in the engine, on its native kernels."""

    def __init__(
        self, target: CausalLMFactory, layers: Sequence[int], dtype: torch.dtype, device: Any, size: int
    ) -> None:
        cache = KvCacheConfig(enable_block_reuse=False)
        config = EngineConfig(
            target.name,
            dtype=str(dtype).removeprefix("torch."),
            device=str(device),
            kv_cache_config=cache,
            world_size=size,
        )
        self._recorder = Recorder(config, target, (*(layer + 1 for layer in layers), LOGITS))
        self._width = len(layers) * target.layout.hidden_size

    def __call__(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        sequences = _sequences(ids, mask)
        if (longest := max(map(len, sequences))) > (room := self._recorder.max_seq_len):
            raise ValueError(f"input_ids has a row of {longest} tokens, and the KV cache has room for only {room}")
        states = self._recorder.together(sequences, lambda: self._states(sequences))
        return states[:, : self._width], states[:, self._width :]

    def _states(self, sequences: list[list[int]]) -> Tensor:
        recordings = [self._recorder.start(sequence, max_tokens=1) for sequence in sequences]
        try:
            return torch.cat([recording.states() for recording in recordings])
        finally:
            self._recorder.abort(recordings)


BACKENDS: dict[str, Callable[[CausalLMFactory, Sequence[int], torch.dtype, Any, int], Backend]] = {
    "hf": Eager,
    "graph": Graph,
    "engine": Native,
}
