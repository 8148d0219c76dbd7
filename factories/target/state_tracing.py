"""Makes the states of a hybrid model's convolutional and recurrent layers into inputs and outputs of its graph.

Those layers reach their states through transformers' cache. Given a state and one token, they take the short path that
decoding uses, which the passes can recognise.
"""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from autodeploy.factories.target.rotary import given_rope_lengths
from autodeploy.factories.target.tracing import Wrapper, one_index
from autodeploy.kernels.private_torch import FakeTensorMode


def has_states(model: Any) -> bool:
    """Whether the cache that transformers would give the model has a layer with a state."""
    layers = transformers.DynamicCache(config=model.config).layers
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)


class _TracedCache(transformers.Cache):
    """Hands out the states in `given`, and collects the new ones in `updated`. It holds no keys or values."""

    def __init__(self, given: dict[str, Tensor]) -> None:
        super().__init__(layers=[])
        self._given = given
        self.updated: dict[str, Tensor] = {}

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._given.get(f"recurrent_{layer_idx}_{state_idx}")

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        self.updated[f"recurrent_{layer_idx}_{state_idx}"] = recurrent_states
        return recurrent_states

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        if (name := f"conv_{layer_idx}_{state_idx}") not in self._given:
            return None
        self.updated[name] = self._given[name].clone()  # The layer overwrites it with the new state.
        return self.updated[name]

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **options: Any) -> Tensor:
        if (name := f"conv_{layer_idx}_{state_idx}") in self._given:
            history = self._given[name]
        else:
            history = conv_states.new_zeros(*conv_states.shape[:-1], options["conv_kernel_size"])
        window = torch.cat([history, conv_states], -1)
        self.updated[name] = window[..., 1:]
        return window

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        pass

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> None:
        return None

    def update_compressed_states(self, states: Tensor, *_: Any, **__: Any) -> Tensor:
        """These feed only a sparse attention's indexer, whose choice is not used."""
        return states


class OneTokenWithStates(Wrapper):
    """Each new state is returned under the name of the graph's input for the old one."""

    def forward(
        self, tokens: Tensor, positions: Tensor, state: dict[str, Tensor], rope_lengths: Tensor | None = None
    ) -> dict[str, Tensor]:
        cache = _TracedCache(state)
        with given_rope_lengths(rope_lengths):
            result = self.model(input_ids=tokens[None], position_ids=positions[None], cache=cache, use_cache=True)
        return {"logits": result.logits[0]} | {f"state_{name}": new for name, new in cache.updated.items()}


def zero_states(model: Any) -> dict[str, Tensor]:
    """The states before the first token. This may leave fake tensors in the model, so do not use it again."""
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        results = OneTokenWithStates(model)(one_index(), one_index(), {})
    del results["logits"]
    return {name.removeprefix("state_"): torch.zeros(()).expand(state.shape) for name, state in results.items()}
