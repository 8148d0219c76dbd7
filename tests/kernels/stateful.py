"""Layers with a state at awkward sizes, and a sequence that runs through one as the engine would."""

import itertools
from typing import NamedTuple

import torch

from autodeploy.kernels import ops

_GENERATOR = torch.Generator().manual_seed(1)


def _randn(*shape):
    return torch.randn(shape, generator=_GENERATOR)


def _uniform(low, high, *shape):
    return low + (high - low) * torch.rand(shape, generator=_GENERATOR)


class Conv(NamedTuple):
    taps: int
    channels: int
    has_bias: bool
    activation: str

    marker, run, commit = ops.causal_conv, ops.cached_conv, ops.commit_conv

    def operands(self, rows):
        """A slice of a wider GEMM's result, as in a graph."""
        return [_randn(rows, self.channels + 3)[:, 3:]]

    def constants(self):
        return _randn(self.taps, self.channels), _randn(self.channels) if self.has_bias else None, self.activation

    def caches(self, slots, drafts):
        return _randn(slots, self.taps - 1, self.channels), _randn(drafts, self.channels)

    def commit_constants(self, constants):
        return ()


class Recurrence(NamedTuple):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    decays_by: str
    has_beta: bool

    marker, run, commit = ops.recurrence, ops.cached_recurrence, ops.commit_recurrence

    @property
    def decay_width(self):
        return self.heads * {"head": 1, "key": self.key_dim, "value": self.value_dim}[self.decays_by]

    def operands(self, rows):
        q, k = (_randn(rows, self.key_heads * self.key_dim + 1)[:, 1:] * self.key_dim**-0.5 for _ in range(2))
        decay = _uniform(*((0, 0.3) if self.decays_by == "value" else (0.8, 1)), rows, self.decay_width)
        beta = _uniform(0, 1, rows, self.heads) if self.has_beta else None
        return [q, k, _randn(rows, self.heads * self.value_dim + 2)[:, 2:], decay, beta]

    def constants(self):
        rates = _uniform(-2, 0, self.heads * self.key_dim, self.value_dim) if self.decays_by == "value" else None
        return rates, self.heads, self.key_heads

    def caches(self, slots, drafts):
        """Columns past a head's last are zero in every state."""
        states = _randn(slots, self.heads, self.key_dim, self.value_dim)
        states = torch.nn.functional.pad(states, (0, -self.value_dim % 32))
        saved = torch.cat([operand for operand in self.operands(drafts)[1:] if operand is not None], 1)
        return states.unflatten(3, (-1, 32)).transpose(2, 3).flatten(1, 2).contiguous(), saved

    def commit_constants(self, constants):
        return *constants, self.heads * self.value_dim, self.decay_width, self.has_beta


LAYERS = {
    "silu": Conv(4, 150, True, "silu"),
    "short": Conv(2, 16, False, "none"),
    "long": Conv(7, 9, False, "silu"),
    "delta": Recurrence(4, 2, 17, 40, "head", True),
    "kda": Recurrence(2, 2, 16, 32, "key", True),
    "mamba2": Recurrence(3, 1, 8, 5, "head", False),
    "mamba": Recurrence(1, 1, 6, 70, "value", False),
}
_PAGE_SIZE, _TREE = 4, [-1, 0, 0, 2, 1, 3, 3, 1, 6]


class _Sequence:
    """Its state is in slot 1, and the checkpoint after two pages goes to slot 2. The slots start with garbage."""

    def __init__(self, layer, constants, kernel_of, device):
        self._layer = layer
        self._kernel_of = kernel_of
        self._device = device
        self._constants = self._placed(constants)
        self.states, self._drafts = self._placed(layer.caches(3, len(_TREE)))

    def run(self, operands, first_index, tree_start=None, *, source=None, grows=False):
        rows = len(operands[0])
        source = (1 if first_index else -1) if source is None else source
        self._span = torch.tensor([[0, rows, first_index, first_index + rows if tree_start is None else tree_start]])
        self._slots = torch.tensor([[source, 1, -1, 2]])
        tables = self._placed([self._span, torch.tensor([_TREE]), self._slots])
        run = self._kernel_of(self._layer.run)
        args = *self._placed(operands), *self._constants, self.states, self._drafts, *tables, _PAGE_SIZE, grows
        return run(*args).cpu()

    def commit(self, path):
        tables = self._placed([torch.tensor([path + [-1] * (len(_TREE) - len(path))]), self._span, self._slots])
        commit = self._kernel_of(self._layer.commit)
        commit(self.states, self._drafts, *tables, _PAGE_SIZE, *self._layer.commit_constants(self._constants))

    def _placed(self, values):
        return [value.to(self._device) if isinstance(value, torch.Tensor) else value for value in values]


def _rows(operands, which):
    return [None if operand is None else operand[which] for operand in operands]


def assert_every_route_gives_the_same_bits(name, kernel_of=lambda op: op, device="cpu"):
    """One prefill, against decoding, a checkpoint, a tree, the tree a level at a time, and its commit."""
    layer = LAYERS[name]
    constants = layer.constants()
    root, path = 5, [0, 2, 3, 6, 8]
    everything = layer.operands(root + len(_TREE) + 2)
    taken = [*range(root), *(root + node for node in path), -2, -1]
    tokens = _rows(everything, taken)

    def started():
        return _Sequence(layer, constants, kernel_of, device)

    whole = started()
    expected = whole.run(tokens, 0)
    torch.testing.assert_close(expected, layer.marker(*tokens, *constants), atol=1e-5, rtol=1e-5)
    final, checkpoint = whole.states[1].clone(), whole.states[2].clone()

    decoded = started()
    assert torch.equal(torch.cat([decoded.run(_rows(tokens, [at]), at, at) for at in range(len(taken))]), expected)
    assert torch.equal(decoded.states[1:], whole.states[1:])
    assert torch.equal(whole.run(_rows(tokens, slice(8, None)), 8, source=2), expected[8:])
    assert torch.equal(whole.states[1], final) and torch.equal(whole.states[2], checkpoint)

    verified = started()
    in_tree = verified.run(_rows(everything, slice(-2)), 0, root)
    assert torch.equal(in_tree[taken[:-2]], expected[:-2])
    verified.commit(path)
    assert torch.equal(verified.run(_rows(tokens, [-2, -1]), len(taken) - 2), expected[-2:])
    assert torch.equal(verified.states[1:], whole.states[1:])

    grown = started()
    cuts = [0, root + 1, root + 3, root + 5, root + 8, root + 9]
    levels = [
        grown.run(_rows(everything, slice(*ends)), ends[0], root, grows=True) for ends in itertools.pairwise(cuts)
    ]
    assert torch.equal(torch.cat(levels), in_tree)
