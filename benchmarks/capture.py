"""Times a target's pass with and without the capture of its states: the same weights, taking turns."""

import argparse
import statistics
import time

import torch
from torch.fx import GraphModule

from autodeploy.cli.flags import positive
from autodeploy.compiler.models import compile_model
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.models import open_model
from autodeploy.runtime.executor import Executor
from autodeploy.transforms.context import Context
from autodeploy.transforms.pipeline import CACHE, run_passes

_CONTEXT = 64
# Each pass's rows, the tokens cached before them, and how many of the rows need logits.
_PASSES = {"Decode": (1, _CONTEXT, 1), "Verify 4 drafts": (5, _CONTEXT, 5), f"Prefill {_CONTEXT}": (_CONTEXT, 0, 1)}


def _compile(
    target: CausalLMFactory, aux_hidden_layers: tuple[int, ...], twin: GraphModule | None = None
) -> GraphModule:
    """With a `twin`, the graph reads that one's very tensors, so that their place in memory plays no part."""
    context = Context(
        target.weights, aux_hidden_layers=aux_hidden_layers, cache_dtype=torch.float16, page_size=2 * _CONTEXT
    )
    module, _ = compile_model(target, context, "target")
    run_passes(CACHE, module, context, "target")
    if twin is not None:
        for (name, buffer), theirs in zip(list(module.named_buffers()), twin.buffers(), strict=True):
            if not torch.equal(buffer, theirs):
                raise RuntimeError(f"{name} differs between the two graphs")
            setattr(module, name, theirs)
    return module


def _inputs(rows: int, cached: int, nodes: int) -> list[torch.Tensor]:
    positions, spans = torch.arange(cached, cached + rows), [[0, rows, cached, cached + rows - nodes]]
    tables = map(torch.tensor, (spans, [list(range(-1, nodes - 1))], [[0]]))
    return [positions, positions, torch.arange(rows - nodes, rows), *tables]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=positive, default=60, help="for each kind of pass")
    args = parser.parse_args()
    target = open_model(args.model)
    layers, plain = target.layout.layers, _compile(target, ())
    captures = {"EAGLE-3's three states": (2, layers // 2, layers - 3), "The final state": (FINAL_NORM,)}
    modules = {"plain": plain} | {
        name: _compile(target, aux_hidden_layers, plain) for name, aux_hidden_layers in captures.items()
    }
    executors = {name: Executor(module) for name, module in modules.items()}

    print(f"| Pass | Without capture, ms | {' | '.join(captures)} | Turns |\n" + "|---" * 5 + "|")
    for kind, sizes in _PASSES.items():
        inputs, deadline = _inputs(*sizes), time.perf_counter() + args.seconds
        seconds: dict[str, list[float]] = {name: [] for name in executors}
        while time.perf_counter() < deadline:
            for name in list(executors)[:: -1 if len(seconds["plain"]) % 2 else 1]:
                start = time.perf_counter()
                executors[name](*inputs)
                seconds[name].append(time.perf_counter() - start)
        ratios = ([a / b for a, b in zip(seconds[name], seconds["plain"], strict=True)] for name in captures)
        added = " | ".join(f"{statistics.median(turns) - 1:+.1%}" for turns in ratios)
        print(f"| {kind} | {statistics.median(seconds['plain']) * 1e3:.1f} | {added} | {len(seconds['plain'])} |")


if __name__ == "__main__":
    main()
