"""Finds where wrong logits come from: the first pass after which they are wrong, and the first layer that differs."""

import bisect
import contextlib
import copy
import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.base.log import logger
from autodeploy.check.comparison import Block, Comparison
from autodeploy.check.deployment import Deployment
from autodeploy.check.interpreter import CallOp, call_reference, run_sequence
from autodeploy.check.reference import Run
from autodeploy.compiler.models import check_captured_width, structure
from autodeploy.kernels import ops
from autodeploy.kernels.private_torch import op_name, pytree
from autodeploy.transforms.ir.edit import tidy
from autodeploy.transforms.ir.graph import outputs
from autodeploy.transforms.prepare.capture_boundaries import capture_boundaries, find_boundaries
from autodeploy.transforms.settings import Pipeline

_LOADING = "load_weights"
_LATER = "insert_paged_attention"
# Errors of hidden states are relative. Two orders of summing in float32 stay well within the first.
_FLOAT32_ERROR = 2e-4
_NOISE_FACTOR = 3
_KERNEL_ERROR = 1e-2


class Difference(NamedTuple):
    """`layer` is `None` if all the layers that could be read are right. `kernel` is blamed in place of the pass."""

    after_pass: str
    layer: int | None
    has_layers: bool
    kernel: str | None = None

    def as_json(self) -> dict[str, Any]:
        return {"pass": None if self.kernel else self.after_pass, "layer": self.layer, "kernel": self.kernel}

    def __str__(self) -> str:
        if self.layer is not None:
            place = f"Layer {self.layer} is the first that differs"
        elif self.has_layers:
            place = "Every layer is right, so the final norm or the LM head differs"
        else:
            place = "Its layers cannot be told apart. The graph differs"
        if self.kernel:
            return f"{place}. Every pass is right, but the kernel {self.kernel} departs from its reference."
        return f"{place}, after the pass {self.after_pass}." + {
            "export": " The model probably mixes tokens outside its cache, or ignores position_ids.",
            _LATER: " The graph is right until it has a KV cache, so that, or a kernel on it, is at fault.",
        }.get(self.after_pass, "")


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    errors = (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1).clamp_min(1e-30)
    return errors.nan_to_num(torch.inf, torch.inf)


class _Stages:
    """The target's graph after each pass, run on the CPU up to the end of the block that is wrong."""

    def __init__(self, deployment: Deployment, comparison: Comparison, block: Block) -> None:
        self._deployment = deployment
        self._comparison = comparison
        self._block = block
        self._positions = comparison.positions[block.rows]
        self._tokens = comparison.tokens[: int(self._positions[-1]) + 1]
        context = dataclasses.replace(comparison.reference.context, image_entry=None, gpu=None)
        self._boundaries: tuple[int, ...] = ()
        with contextlib.suppress(UnsupportedModelError):  # Then the engine cannot capture its layers either.
            tidy(exported := deployment.target.export())
            boundaries = tuple(sorted(boundary for boundary in find_boundaries(exported) if boundary > 0))
            capture_boundaries(exported, dataclasses.replace(context, aux_hidden_layers=boundaries))
            check_captured_width(deployment.target, exported, boundaries)
            self._boundaries = boundaries
        self._context = dataclasses.replace(context, aux_hidden_layers=self._boundaries)
        self.graphs: dict[str, GraphModule] = {}
        self._runs: dict[str, Run] = {}
        # An engine adds an adapter only in a late pass, and every stage here must be the whole model.
        traced = deployment.target.with_traced_branches()
        structure(traced, self._context, Pipeline(deployment.config.transforms, self._keep))
        self.names = [*self.graphs, _LOADING]

    @property
    def has_layers(self) -> bool:
        return bool(self._boundaries)

    def is_wrong(self, name: str) -> bool:
        rows = self._block.rows
        logprobs = self._comparison.logprobs_of(self.run(name).logits, rows)
        return self._comparison.judge(rows, logprobs, is_rounded=name == _LOADING).is_wrong

    def run(self, name: str) -> Run:
        if name not in self._runs:
            logger.info("Running the graph after %s", name)
            self._runs[name] = self._run_in_engine() if name == _LATER else self._interpret(name, call_reference)
        return self._runs[name]

    def first_layer(self, name: str) -> int | None:
        """A right export is the better measure, since its layers end exactly where the later graphs' do."""
        rows, comparison = self._block.rows, self._comparison
        typical = comparison.reference.tolerance.typical
        clean = [layer[rows] for layer in comparison.expected.layers]
        noise = [0.0] * len(self._boundaries)
        if name in (_LOADING, _LATER) and len(clean) == len(noise):
            pairs = zip(comparison.noisy.layers, clean, strict=True)
            noise = [typical(_relative_errors(noisy[rows], exact)) for noisy, exact in pairs]
        expected = clean if name == "export" else self.run("export").layers
        for boundary, actual, right, layer_noise in zip(
            self._boundaries, self.run(name).layers, expected, noise, strict=False
        ):
            is_comparable = actual.shape == right.shape
            allowed = _FLOAT32_ERROR + _NOISE_FACTOR * layer_noise
            if is_comparable and typical(_relative_errors(actual, right)) > allowed:
                return boundary - 1
        return None

    def wrong_kernel(self) -> str | None:
        """The first native kernel that departs from its reference on the model's own values."""
        wrong = []

        def compare(node: Node, args: Any, kwargs: Any) -> Any:
            expected = call_reference(node, args, kwargs)
            op: Any = node.target
            if op in ops.NATIVE_OPS:
                pairs = zip(pytree.tree_leaves(op(*args, **kwargs)), pytree.tree_leaves(expected), strict=True)
                if any(_relative_errors(a[None].float(), b[None].float()) > _KERNEL_ERROR for a, b in pairs):
                    wrong.append(op_name(op))
            return expected

        self._interpret(_LOADING, compare)
        return wrong[0] if wrong else None

    def _keep(self, _: str, name: str, module: GraphModule) -> None:
        self.graphs[name] = graph = GraphModule(module, copy.deepcopy(module.graph))
        tidy(graph)
        if "features" not in outputs(graph):
            capture_boundaries(graph, self._context)

    @functools.cached_property
    def _loaded(self) -> GraphModule:
        target, pipeline = self._deployment.target, Pipeline(self._deployment.config.transforms)
        module, _ = structure(target, self._context, pipeline)
        pipeline.run(pipeline.weights, module, dataclasses.replace(self._context, adapter=target.adapter_weights()))
        return module

    def _interpret(self, name: str, call_op: CallOp) -> Run:
        module = self._loaded if name == _LOADING else self.graphs[name]
        context = dataclasses.replace(self._context, weights=self._comparison.reference.rounding.weights)
        results = run_sequence(module, context, self._tokens, self._positions, call_op)
        return Run(results["logits"], self._layers(results.get("features")))

    def _run_in_engine(self) -> Run:
        """Its logits are known to be wrong."""
        vars(self).pop("_loaded", None)  # One copy of the weights at a time.
        if not self._boundaries:
            return Run(torch.empty(0), [])
        [features] = self._deployment.hidden_states([self._tokens], self._boundaries)
        return Run(torch.empty(0), self._layers(features[self._positions]))

    def _layers(self, features: Tensor | None) -> list[Tensor]:
        return [] if features is None else list(features.chunk(len(self._boundaries), 1))


def first_difference(deployment: Deployment, comparison: Comparison, block: Block) -> Difference:
    """Bisects the passes, on the assumption that none mends what an earlier one broke."""
    stages = _Stages(deployment, comparison, block)
    name = [*stages.names, _LATER][bisect.bisect_left(stages.names, True, key=stages.is_wrong)]
    kernel = stages.wrong_kernel() if name == _LATER else None
    return Difference(name, stages.first_layer(name), stages.has_layers, kernel)
