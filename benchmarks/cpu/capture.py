"""Times a target's pass with and without the capture of its states: the same weights, taking turns."""

import argparse
import functools
import statistics

import torch
from torch.fx import GraphModule

from autodeploy.base.flag_values import positive
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.factories.target.models import open_model
from autodeploy.runtime.executor import Executor
from benchmarks.lib.passes import CONTEXT, compile_target, pass_inputs, time_in_turns

# Each pass's rows, the tokens cached before them, and how many of the rows need logits.
_PASSES = {"Decode": (1, CONTEXT, 1), "Verify 4 drafts": (5, CONTEXT, 5), f"Prefill {CONTEXT}": (CONTEXT, 0, 1)}


def _sharing_tensors(module: GraphModule, twin: GraphModule) -> GraphModule:
    """Makes the graph read its twin's very tensors, so that their place in memory plays no part."""
    for (name, buffer), theirs in zip(list(module.named_buffers()), twin.buffers(), strict=True):
        if not torch.equal(buffer, theirs):
            raise RuntimeError(f"{name} differs between the two graphs")
        setattr(module, name, theirs)
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=positive, default=60, help="for each kind of pass")
    args = parser.parse_args()
    target = open_model(args.model)
    layers, plain = target.layout.layers, compile_target(target)
    captures = {"EAGLE-3's three states": (2, layers // 2, layers - 3), "The final state": (FINAL_NORM,)}
    modules = {"plain": plain} | {
        name: _sharing_tensors(compile_target(target, aux_hidden_layers), plain)
        for name, aux_hidden_layers in captures.items()
    }
    executors = {name: Executor(module) for name, module in modules.items()}

    print(f"| Pass | Without capture, ms | {' | '.join(captures)} | Turns |\n" + "|---" * 5 + "|")
    for kind, sizes in _PASSES.items():
        passes = {name: functools.partial(executor, *pass_inputs(*sizes)) for name, executor in executors.items()}
        seconds = time_in_turns(passes, args.seconds)
        ratios = ([a / b for a, b in zip(seconds[name], seconds["plain"], strict=True)] for name in captures)
        added = " | ".join(f"{statistics.median(turns) - 1:+.1%}" for turns in ratios)
        print(f"| {kind} | {statistics.median(seconds['plain']) * 1e3:.1f} | {added} | {len(seconds['plain'])} |")


if __name__ == "__main__":
    main()
