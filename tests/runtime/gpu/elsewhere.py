"""A pretended device for plain torch code: it computes on the CPU, but like a GPU it refuses the host's tensors."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

ELSEWHERE = torch.device("mps")
_MAY_MIX = "to", "copy_", "_has_compatible_shallow_copy_type", "__set__"


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_meta]


def _is_there(tensor):
    return hasattr(tensor.untyped_storage(), "is_elsewhere")


class Elsewhere(TorchFunctionMode):
    operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        given, is_sent = (
            _tensors((args, kwargs)),
            any(isinstance(x, torch.device) and x == ELSEWHERE for x in (*args, *kwargs.values())),
        )
        there = [tensor for tensor in given if _is_there(tensor)]
        if name == "_parse_to" or not (there or is_sent):
            return function(*args, **kwargs)
        if function == torch.Tensor.device.__get__:
            return ELSEWHERE
        if name == "cpu":
            return args[0].clone()
        may_mix = name in _MAY_MIX or (name == "__getitem__" and _is_there(args[0]))
        assert name != "numpy" and (may_mix or all(_is_there(x) or not x.ndim for x in given)), f"{name} mixes devices"
        self.operations += 1
        args, kwargs = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        result = function(*args, **kwargs)
        result = result.clone() if name == "to" and not there else result
        for tensor in _tensors(result) if name != "copy_" else ():
            tensor.untyped_storage().is_elsewhere = True
        return result
