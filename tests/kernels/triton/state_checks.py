"""That the ops with a state give the same bits by every route and tile. Each check takes a device."""

import contextlib
import itertools
from typing import NamedTuple
from unittest import mock

import torch

from autodeploy.kernels import ops
from autodeploy.kernels.ops.recurrent import FIRST_CHECKPOINT, OWN, SOURCE
from autodeploy.kernels.triton import recurrence
from tests.kernels.cases import ints
from tests.kernels.stateful import LAYERS, Conv, Recurrence, assert_every_route_gives_the_same_bits
from tests.kernels.triton.product_checks import gpu_kernel

_STATES_AT = {ops.cached_recurrence: 8, ops.commit_recurrence: 0}
_PAGE = 8
_PARENTS = [-1, 0, 0, 1, 1, 2, 5, 3, 7, 0, 8]
_PATH = [0, 1, 3, 7, 8]

SHAPES = {
    "qwen3.5": (Recurrence(16, 16, 128, 128, "head", True), Recurrence(1, 1, 128, 32, "head", True)),
    "qwen3-next": (Recurrence(32, 16, 128, 128, "head", True), Recurrence(2, 1, 128, 16, "head", True)),
    "kimi": (Recurrence(32, 32, 128, 128, "key", True), Recurrence(1, 1, 128, 16, "key", True)),
    "mamba2": (Recurrence(128, 8, 128, 64, "head", False), Recurrence(2, 1, 256, 24, "head", False)),
    "mamba": (Recurrence(1, 1, 16, 8192, "value", False), Recurrence(1, 1, 16, 200, "value", False)),
    "odd": (Recurrence(30, 10, 96, 190, "head", True), Recurrence(2, 2, 21, 37, "key", True)),
    "conv": (Conv(4, 6144, False, "silu"), Conv(4, 128, False, "silu")),
    "odd-conv": (Conv(3, 2050, True, "none"), Conv(11, 70, True, "none")),
}
"""Each layer for a GPU, and for the interpreter."""


def in_reference_order(op):
    """The op's GPU kernel, for states whose tiles lie as the reference's do."""
    if op not in _STATES_AT:
        return gpu_kernel(op)

    def run(*args):
        at = _STATES_AT[op]
        transposed = args[at].mT.contiguous()
        result = gpu_kernel(op)(*args[:at], transposed.view_as(args[at]), *args[at + 1 :])
        args[at].copy_(transposed.mT)
        return result

    return run


def launch_real_layer(name):
    """A prefill, a step that decodes, and trees with their commit, on tensors without values."""
    layer = SHAPES[name][0]
    with torch.device("meta"):
        constants, caches = layer.constants(), layer.caches(1, 1)
        for rows, requests, width in [(4096, 1, 1), (64, 64, 1), (256, 16, 16)]:
            operands = [None if x is None else x.contiguous() for x in layer.operands(rows)]
            spans, trees, slots = (torch.empty(requests, columns, dtype=torch.int64) for columns in (4, width, 8))
            gpu_kernel(layer.run)(*operands, *constants, *caches, spans, trees, slots, 32, False)
        gpu_kernel(layer.commit)(*caches, trees, spans, slots, 32, *layer.commit_constants(constants))


class _Request(NamedTuple):
    first_index: int
    committed: int  # Its rows up to the root.
    drafts: int = 0
    checkpoints: tuple[int, ...] = ()  # The pages at whose ends it saves one.
    is_hit: bool = False  # Whether it starts from a checkpoint.

    @property
    def path(self):
        return [node for node in _PATH if node <= self.drafts]


def _requests(long):
    """Two prefills have at least `long` rows. Every checkpoint is passed, and two of them by a commit."""
    end = -(-(long + 6) // _PAGE)
    return [
        _Request(50, 1),
        _Request(0, end * _PAGE - 2, drafts=10, checkpoints=(1, end)),
        _Request(13, 1, drafts=4, checkpoints=(2,)),
        _Request(16, long, checkpoints=(2 + long // _PAGE,), is_hit=True),
        _Request(6, 3, drafts=2, checkpoints=(1,)),
    ]


class _Batch:
    """Requests on one layer. All slots start with garbage."""

    def __init__(self, layer, requests):
        self._layer, self._requests = layer, requests
        pages = max(page for request in requests for page in request.checkpoints)
        self._slots = torch.full((len(requests), FIRST_CHECKPOINT + pages), -1)
        free = itertools.count()
        for slots, request in zip(self._slots, requests, strict=True):
            slots[OWN] = next(free)
            slots[SOURCE] = next(free) if request.is_hit else slots[OWN] if request.first_index else -1
            for page in request.checkpoints:
                slots[FIRST_CHECKPOINT + page - 1] = next(free)
        self._caches = layer.caches(next(free), len(requests) * len(_PARENTS))
        self._first_rows = [0, *itertools.accumulate(request.committed + request.drafts for request in requests)]
        self.rows = self._first_rows[-1]
        self._operands, self._constants = layer.operands(self.rows), layer.constants()

    def _start(self, device):
        """The operands, constants and caches, each aligned."""
        groups = self._operands, self._constants, self._caches
        return [[x.to(device).contiguous().clone() if torch.is_tensor(x) else x for x in group] for group in groups]

    def together(self, kernel_of, device, padding=0):
        """One pass and its commit. It gives the results and the states."""
        operands, constants, caches = self._start(device)
        spans = [
            [row, request.committed + request.drafts, request.first_index, request.first_index + request.committed - 1]
            for row, request in zip(self._first_rows, self._requests, strict=False)
        ]
        spans = ints(spans + [[self.rows, 0, 0, 0]] * padding).to(device)
        paths = [request.path for request in self._requests] + [[]] * padding
        paths = ints([path + [-1] * (len(_PARENTS) - len(path)) for path in paths]).to(device)
        slots = torch.nn.functional.pad(self._slots, (0, 0, 0, padding), value=-1).to(device)
        parents = ints([_PARENTS] * len(spans)).to(device)
        out = kernel_of(self._layer.run)(*operands, *constants, *caches, spans, parents, slots, _PAGE, False)
        kernel_of(self._layer.commit)(*caches, paths, spans, slots, _PAGE, *self._layer.commit_constants(constants))
        return out.cpu(), caches[0].cpu()

    def kept_rows(self):
        """Each request's rows up to its root, and along its path."""
        return [
            [*range(row, row + request.committed - 1), *(row + request.committed - 1 + node for node in request.path)]
            for row, request in zip(self._first_rows, self._requests, strict=False)
        ]

    def apart(self, device, chunk):
        """Each request's kept rows alone and without a tree: the first on its own, and the rest in chunks."""
        operands, constants, caches = self._start(device)
        results = []
        for request, rows, slots in zip(self._requests, self.kept_rows(), self._slots.clone(), strict=True):
            for start, end in itertools.pairwise([0, *range(1, len(rows), chunk), len(rows)]):
                span = [0, end - start, request.first_index + start, request.first_index + end - 1]
                tables = [table.to(device) for table in (ints([span]), ints([[-1]]), slots[None])]
                taken = [None if operand is None else operand[rows[start:end]] for operand in operands]
                results.append(in_reference_order(self._layer.run)(*taken, *constants, *caches, *tables, _PAGE, False))
                slots[SOURCE] = slots[OWN]
        return torch.cat(results).cpu(), caches[0].cpu()


def _run_together(batch, device, padding):
    """The kept rows' results and the states, once all have been compared with the CPU's."""
    out, states = batch.together(in_reference_order, device, padding)
    torch.testing.assert_close((out, states), batch.together(lambda op: op, "cpu"), atol=2e-5, rtol=1e-5)
    return out[list(itertools.chain(*batch.kept_rows()))], states


def _is_emulated(device):
    return torch.device(device).type == "cpu"


def a_state_ignores_its_route(name, device):
    assert_every_route_gives_the_same_bits(name, in_reference_order, device)


def a_mixed_batch_recurs_as_its_requests_do_alone(name, device):
    """The interpreter's layers are too small to need deep tiles, and so are given them for the batch."""
    is_emulated = _is_emulated(device)
    batch = _Batch(SHAPES[name][is_emulated], _requests(35 if is_emulated else 333))
    with mock.patch.object(recurrence, "_PROGRAMS", 1) if is_emulated else contextlib.nullcontext():
        together = _run_together(batch, device, padding=3)
    for chunk in (33,) if is_emulated else (1, 100):
        torch.testing.assert_close(batch.apart(device, chunk), together, atol=0, rtol=0)


def a_mixed_batch_convolves_as_its_requests_do_alone(name, device):
    """With as many requests as rows, it gets the blocks of a step that decodes."""
    is_emulated = _is_emulated(device)
    batch = _Batch(SHAPES[name][is_emulated], _requests(70 if is_emulated else 333))
    apart = batch.apart(device, chunk=67)
    for padding in (3, batch.rows):
        torch.testing.assert_close(_run_together(batch, device, padding), apart, atol=0, rtol=0)


CASES = [
    *((a_state_ignores_its_route, name) for name in LAYERS),
    *((a_mixed_batch_recurs_as_its_requests_do_alone, name) for name in SHAPES if "conv" not in name),
    *((a_mixed_batch_convolves_as_its_requests_do_alone, name) for name in SHAPES if "conv" in name),
]
"""Each check, and its settings."""
