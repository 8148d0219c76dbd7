"""Undoes what llama.cpp's converter does to the weights of recurrent and convolutional layers."""

from collections.abc import Callable

import torch
from torch import Tensor

from autodeploy.base.errors import CheckpointError
from autodeploy.factories.checkpoint.gguf.keys import Config
from autodeploy.kernels.quantized_tensor import QuantizedTensor


def _a_log(rates: Tensor) -> Tensor:
    """The file has `-exp(A_log)`, and Mamba-2's as a column."""
    if not rates.is_meta and not bool((rates <= 0).all()):
        raise CheckpointError("an ssm_a tensor holds decay rates that are not negative: the file is damaged")
    logarithms = rates.double().neg().log().float()
    return logarithms.squeeze(1) if rates.ndim == 2 else logarithms


def _depthwise(taps: Tensor) -> Tensor:
    return taps.reshape(-1, 1, taps.shape[-1])


# By a tensor's name within its block. These hold for every architecture.
RESTORERS: dict[str, Callable[[Tensor], Tensor]] = {
    "ssm_a": _a_log,
    "ssm_d": torch.flatten,
    "ssm_norm.weight": torch.flatten,
    **dict.fromkeys(("ssm_conv1d.weight", "ssm_conv1d_q.weight", "shortconv.conv.weight"), _depthwise),
    "ffn_gate_inp_shexp.weight": torch.atleast_2d,
}


class DeltaHeads:
    """The heads of a Gated DeltaNet layer. Transformers keeps the value heads that share a key head together."""

    def __init__(self, config: Config) -> None:
        self._key_heads = config["linear_num_key_heads"]
        self._value_heads = config["linear_num_value_heads"]
        self._key_rows = self._key_heads * config["linear_key_head_dim"]
        self._value_rows = self._value_heads * config["linear_value_head_dim"]

    def by_key_head(self, qkvz: Tensor) -> Tensor:
        """Qwen3-Next's one projection, from all its queries, then all keys, values and gates."""
        parts = qkvz.split([self._key_rows, self._key_rows, self._value_rows, self._value_rows])
        return torch.cat([part.unflatten(0, (self._key_heads, -1)) for part in parts], 1).flatten(0, 1)

    def unmerged(self, name: str, stored_as: str, tensor: Tensor) -> Tensor:
        """Newer files hold Qwen3.5's four projections as two."""
        if stored_as == "attn_qkv_gate.weight":
            qkv, gates = tensor.split([2 * self._key_rows + self._value_rows, self._value_rows])
            return gates if name == "in_proj_z.weight" else qkv
        if stored_as == "ssm_beta_alpha.weight":
            betas, alphas = tensor.split([self._value_heads] * 2)
            return alphas if name == "in_proj_a.weight" else betas
        return tensor

    def untiled(self, name: str, tensor: Tensor) -> Tensor:
        """Puts the value heads back in transformers' order."""
        if self._key_heads == self._value_heads or name == "norm.weight":
            return tensor
        if name == "out_proj.weight":
            places = self._grouped(torch.arange(tensor.shape[1], device=tensor.device))
            # A block may span several heads, so quantised columns stay put, and the activations move instead.
            return tensor.with_inputs(places) if isinstance(tensor, QuantizedTensor) else tensor[:, places]
        if name in ("in_proj_qkv.weight", "conv1d.weight"):
            queries_and_keys, values = tensor.split([2 * self._key_rows, self._value_rows])
            return torch.cat([queries_and_keys, self._grouped(values)])
        return self._grouped(tensor)

    def _grouped(self, rows: Tensor) -> Tensor:
        tiles = rows.unflatten(0, (self._value_heads // self._key_heads, self._key_heads, -1))
        return tiles.transpose(0, 1).flatten(0, 2)
