"""The optimiser: Muon on whitened inputs for the matrices, and Adam for the norms' scales.

A target's hidden states lie mostly along a few directions. Whitening makes a step change a layer's outputs equally in
all of them, which a short run needs. torch's own Muon does not whiten, and computes in bfloat16, which most CPUs
emulate.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autodeploy.train.data_parallel import DataParallelGroup
from autodeploy.train.moments import second_moment, whitener
from autodeploy.train.student import Student

_MATRIX_LR = 0.011
_NORM_LR = 0.004
# For a head that is trained already. Its trainer chose the size of each layer's outputs, so steps are relative to that.
_RELATIVE_MATRIX_LR = 0.004
_MOMENTUM = 0.9
_BETA2 = 0.99
_WEIGHT_DECAY = 0.1
_MEASURE_EVERY = 16
_MOMENT_DECAY = 0.75


def _orthogonal(matrix: Tensor) -> Tensor:
    """Orthogonalises a matrix: the same singular vectors, with singular values of about 1."""
    wide = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    wide = wide / wide.norm().clamp_min(1e-30)
    sizes, directions = torch.linalg.eigh(wide @ wide.T)
    result = directions / (sizes.clamp_min(0) + 0.01 / len(sizes)).sqrt() @ directions.T @ wide
    return result if matrix.shape[0] <= matrix.shape[1] else result.T


class Optimiser:
    def __init__(self, student: Student, ranks: DataParallelGroup) -> None:
        self._head = student.head
        self._trained = student.trained
        self._is_relative = student.init is not None
        self._ranks = ranks
        self._momenta = {name: torch.zeros_like(tensor) for name, tensor in self._trained.items()}
        # Second moments: of a matrix's inputs, and of a vector's gradients.
        self._moments = {
            name: weight.new_zeros([weight.shape[-1]] * weight.ndim) for name, weight in self._trained.items()
        }
        self._whiteners: dict[str, Tensor] = {}

    def state(self) -> dict[str, Tensor]:
        parts = {"momentum": self._momenta, "moment": self._moments}
        return {f"{kind}.{name}": tensor for kind, part in parts.items() for name, tensor in part.items()}

    @contextlib.contextmanager
    def measuring(self, step: int) -> Iterator[None]:
        """Wraps a step's forward passes. Every few steps, it updates the second moment of each matrix's inputs."""
        names = [name for name, tensor in self._trained.items() if tensor.ndim == 2 and step % _MEASURE_EVERY == 0]
        inputs: dict[str, list[Tensor]] = {name: [] for name in names}
        with contextlib.ExitStack() as hooks:
            for name, seen in inputs.items():

                def keep(_: Any, args: Any, seen: list[Tensor] = seen) -> None:
                    seen.append(args[0].detach().flatten(0, -2))

                hooks.enter_context(
                    self._head.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(keep)
                )
            yield
        for name, seen in inputs.items():
            moment = second_moment(torch.cat(seen)) / self._ranks.world_size
            self._ranks.all_reduce_sum([moment])
            self._moments[name].lerp_(moment, max(1 - _MOMENT_DECAY, 1 / (1 + step // _MEASURE_EVERY)))
            self._whiteners.pop(name, None)

    @torch.no_grad()
    def step(self, step: int, lr_scale: float) -> None:
        """Updates the weights and clears the gradients. `lr_scale` multiplies the learning rate."""
        gradients: list[Any] = [tensor.grad for tensor in self._trained.values()]
        self._ranks.all_reduce_sum(gradients)
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise FloatingPointError("the gradients are not finite: the target's hidden states probably are not either")
        for (name, tensor), gradient in zip(self._trained.items(), gradients, strict=True):
            direction = gradient.lerp(self._momenta[name].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
            if tensor.ndim == 1:
                squares = self._moments[name].lerp_(gradient.square(), 1 - _BETA2) / (1 - _BETA2 ** (step + 1))
                tensor.sub_(lr_scale * _NORM_LR * tensor.abs().mean() * direction / (squares.sqrt() + 1e-12))
            else:
                if name not in self._whiteners:
                    self._whiteners[name] = whitener(self._moments[name])
                white = self._whiteners[name]
                lr = lr_scale * (_RELATIVE_MATRIX_LR if self._is_relative else _MATRIX_LR)
                gain = max(tensor.shape[0] / tensor.shape[1], 1) ** 0.5
                if self._is_relative:
                    gain *= float((tensor @ self._moments[name] * tensor).sum(1).median().clamp_min(0).sqrt())
                tensor.addmm_(_orthogonal(direction @ white.T), white, beta=1 - lr * _WEIGHT_DECAY, alpha=-lr * gain)
            tensor.grad = None
