"""Weight initialisation that spares a short run the slowest part of learning.

An EAGLE-3 head sees the newest token only through attention, and from random weights it takes long to learn that. Here
half of its attention heads start by reading that token. The others start as induction heads: they find where the token
came before, and copy what followed it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.train.data.packing import Pack
from autodeploy.train.moments import outlier_weights, regression, second_moment, whitener
from autodeploy.train.student import Student
from autodeploy.train.unroll import unroll

# A sharpness is about the attention score of a match.
_READ_SHARPNESS = 10.0
_COPY_SHARPNESS = 8.0
_READ_GAIN = 0.7
_COPY_GAIN = 0.5
_COPY_SHARE = 0.5


def _unit(rows: Tensor) -> Tensor:
    return functional.rms_norm(rows, rows.shape[-1:])


def _rms(rows: Tensor) -> Tensor:
    return (rows * outlier_weights(rows)).square().mean(0).sqrt().clamp_min(1e-12)


def _components(rows: Tensor) -> Tensor:
    """Maps rows to their principal components, largest first, each of about unit size."""
    sizes, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    return (directions / (sizes.clamp_min(0) + 0.1 * sizes.median().clamp_min(1e-2)).sqrt()).T.flip(0)


def _spread(finals: Tensor) -> Tensor:
    return finals.std(0, correction=0).clamp_min(1e-3 * _rms(finals).median())


@torch.no_grad()
def adopt(student: Student, packs: Sequence[Pack]) -> None:
    """Prepares a head that has its weights already.

    It goes on aiming at the target's final hidden states only if it is near them. Other trainers' heads have learnt
    states that suit their own LM heads, and would lose what they know.
    """
    finals = torch.cat([pack.finals for pack in packs])
    student.spread.copy_(_spread(finals))
    states = torch.cat([step.states for pack in packs for step in unroll(student.head, pack, 1)])
    student.aims_at_finals.fill_(states.shape == finals.shape and bool(student.distances(states, finals).median() < 1))


@torch.no_grad()
def initialise(student: Student, pack: Pack, seed: int) -> None:
    """Initialises the head's weights from the statistics of `pack`, a few thousand tokens of the data."""
    generator = torch.Generator().manual_seed(seed)

    def noise(outputs: int, inputs: int) -> Tensor:
        return torch.randn(outputs, inputs, generator=generator).to(student.device) / inputs**0.5

    head = student.head
    width = student.config["hidden_size"]
    size = student.config["head_dim"]
    for tensor in student.trained.values():
        tensor.copy_(noise(*tensor.shape) if tensor.ndim == 2 else torch.ones_like(tensor))
    layer = head.model.layers[0]
    layer.mlp.down_proj.weight *= 0.1
    head.norm.weight.copy_(_rms(pack.finals))
    student.spread.copy_(_spread(pack.finals))

    vocabulary = _unit(head.model.embed_tokens(student.token_ids))
    to_code = _components(vocabulary)
    # A slot's features are those of the token that the slot before it holds.
    token_codes = _unit(head.model.embed_tokens(pack.tokens.roll(1))) @ to_code.T
    projection = regression(pack.features, pack.finals / head.norm.weight)
    projection += 0.5 * noise(width, width) @ regression(pack.features, token_codes)
    head.model.fc.weight.copy_(projection)
    to_token_code = regression(_unit(head.project(pack.features)), token_codes)

    attention = layer.self_attn
    q, k, v = (
        linear.weight.mul_(0.2).view(-1, size, 2, width)
        for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    o = attention.o_proj.weight.view(width, -1, size)
    # The direction in which the state raises a token's logit most, for the least change to the other logits.
    outputs = head.lm_head.weight * head.norm.weight
    white = whitener(second_moment(outputs))
    raising = regression(vocabulary @ to_code.T, outputs @ white.T @ white)
    raising *= _COPY_GAIN * (width / raising.square().sum()).sqrt()
    # The low-frequency dimensions, which RoPE hardly rotates.
    slow = torch.arange(size, device=student.device) % (size // 2) >= size // 4
    copying = int(len(q) * _COPY_SHARE)
    for index in range(len(q)):
        copies = index < copying
        first = (index if copies else index - copying) * size
        v[index, :, 0] += to_code[first : first + size]
        if copies:
            probe = noise(int(slow.sum()), width) * (_COPY_SHARPNESS * size**0.5 / slow.sum()) ** 0.5
            q[index, slow, 0] += probe @ to_code
            k[index, slow, 1] += probe @ to_token_code
            o[:, index] = raising[:, first : first + size]
        else:
            probe = noise(size, width) @ to_code * (_READ_SHARPNESS / size**0.5) ** 0.5
            q[index, :, 0] += probe
            k[index, :, 0] += probe
            o[:, index] *= _READ_GAIN
