"""Takes an adapter's stored tensors into memory, in the form that an engine's tables are written from."""

import hashlib
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from autodeploy.base.errors import CheckpointError
from autodeploy.factories.checkpoint.lora.branch import Branch
from autodeploy.kernels.adapter_weights import AdapterWeights, Factors


def _copied(stored: Tensor) -> Tensor:
    return stored.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)


def read_factors(branch: Branch, read: Callable[[str], Tensor | None], earlier: Factors | None = None) -> Factors:
    """Where `read` gives `None`, the `earlier` tensor stays."""
    down, up, magnitude = (None if key is None else read(key) for key in (branch.down, branch.up, branch.magnitude))
    fresh = (
        None if down is None else _copied(down),
        None if up is None else _copied(up.T).mul_(branch.scaling),
        None if magnitude is None else _copied(magnitude),
    )
    tensors = (old if new is None else new for old, new in zip(earlier or fresh, fresh, strict=False))
    return Factors._make([*tensors, branch.scaling])


def with_digest(name: str, layers: Mapping[str, Factors]) -> AdapterWeights:
    digest = hashlib.sha256()
    for layer, factors in sorted(layers.items()):
        digest.update(repr((layer, [tuple(tensor.shape) for tensor in factors.tensors])).encode())
        for tensor in factors.tensors:
            digest.update(tensor.numpy().data)
    return AdapterWeights(name, layers, digest.digest())


def require_finite(adapter: AdapterWeights) -> None:
    for layer, factors in adapter.layers.items():
        if not all(np.isfinite(tensor.numpy()).all() for tensor in factors.tensors):
            raise CheckpointError(f"The adapter {adapter.name} has NaN or infinite values for {layer}")
