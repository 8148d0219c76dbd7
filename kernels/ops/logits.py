"""Ops that reduce over the vocabulary."""

import torch
from torch import Tensor

from autodeploy.kernels.ops.registry import REFERENCES, define, unknown_size


@define(lambda logits: logits.new_empty(logits.shape[0], dtype=torch.int64))
def argmax(logits: Tensor) -> Tensor:
    """Each row's first largest entry; -1 where the row holds NaN or has no finite maximum."""
    return logits.argmax(1).where(logits.amax(1).isfinite(), -1)


def _fake_top(logits: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], unknown_size())
    return counts.new_empty(shape), logits.new_empty(shape)


@define(_fake_top)
def top_logprobs(logits: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The ids and log-probabilities of each row's `counts[row]` best tokens, padded with -1 and -inf."""
    width = max(counts.tolist(), default=0)
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, :width]
    wanted = (torch.arange(width) < counts[:, None]) & (REFERENCES[argmax](logits) >= 0)[:, None]
    return ids.where(wanted, -1), logits.log_softmax(1).gather(1, ids).where(wanted, -torch.inf)
