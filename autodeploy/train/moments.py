"""Second moments of a layer's inputs, and the whitening and regression that follow from them."""

import torch
from torch import Tensor

_DAMPING = 0.1


def outlier_weights(rows: Tensor) -> Tensor:
    """Row weights that scale outliers down: a first token's hidden state can be thousands of times the usual size."""
    sizes = rows.norm(dim=1, keepdim=True).clamp_min(1e-20)
    return (2 * sizes.median() / sizes).clamp_max(1)


def second_moment(rows: Tensor) -> Tensor:
    rows = rows * outlier_weights(rows)
    return rows.T @ rows / len(rows)


def whitener(moment: Tensor) -> Tensor:
    """A matrix W for which `rows @ W.T` is about white. Damping keeps it from magnifying mere noise."""
    sizes = moment.diagonal()
    damped = moment + torch.diag(_DAMPING * sizes + 1e-4 * sizes.median() + 1e-20)
    identity = torch.eye(len(moment), device=moment.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(damped), identity, upper=False)


def regression(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The least-squares weight of a linear layer from `inputs` to `outputs`."""
    white = whitener(second_moment(inputs))
    return outputs.T @ (inputs * outlier_weights(inputs).square()) / len(inputs) @ white.T @ white
