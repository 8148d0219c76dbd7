"""Lists what a step would launch: Triton's kernels, and each op of torch's that computes or copies."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autodeploy.kernels.triton import launch


@contextlib.contextmanager
def noting_launches(note, *, with_empty_results=True):
    """`note` is given the name of each. No Triton kernel runs."""

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            is_left_out = not with_empty_results and isinstance(result, torch.Tensor) and not result.numel()
            if not (op.is_view or "empty" in op.__name__ or is_left_out):
                note(op.__name__)
            return result

    with mock.patch.object(launch, "start", lambda function, *_: note(function.fn.__name__)), Noting():
        yield
