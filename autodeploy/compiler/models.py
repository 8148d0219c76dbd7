"""Takes one model, or one part of a drafter, to a graph that has its weights but as yet no cache."""

import time
import warnings

from torch.fx import GraphModule

from autodeploy.compiler.check import check_against_eager, probe_sequences, run_sequences
from autodeploy.compiler.graph_cache import load_graph, store_graph
from autodeploy.core import disk_cache
from autodeploy.core.errors import AutodeployWarning, UnsupportedModelError
from autodeploy.core.interfaces import Exportable
from autodeploy.core.progress import logger
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.transforms.context import Context
from autodeploy.transforms.isolate_fallbacks import fallback_ops
from autodeploy.transforms.pipeline import REQUIRED, STRUCTURE, WEIGHTS, PassReport, run_passes


def structure(model: Exportable, context: Context, role: str) -> tuple[GraphModule, list[PassReport]]:
    """The graph before it has weights."""
    key = [model.structure_key(), context.boundaries]
    if cached := load_graph(key, role):
        return cached
    logger.info("Compiling %s", model.name)
    start = time.perf_counter()
    module = model.export()
    report = [PassReport(role, "export", len(module.graph.nodes), time.perf_counter() - start)]
    try:
        required = REQUIRED if isinstance(model, CausalLMFactory) else {}
        report += run_passes(STRUCTURE, module, context, role, required=required)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{model.name} cannot be compiled: {error}") from error
    store_graph(key, module, report)
    return module, report


def _load(model: Exportable, module: GraphModule, context: Context, role: str) -> list[PassReport]:
    logger.info("Loading %s", model.name)
    return run_passes(WEIGHTS, module, context, role)


def _load_and_check(model: CausalLMFactory, module: GraphModule, context: Context, role: str) -> list[PassReport]:
    key = ["checked", model.structure_key(), model.weights_key(), str(context.weight_dtype)]
    if disk_cache.read(key) is not None:
        return _load(model, module, context, role)
    logger.info("Running %s in transformers, to check against", model.name)
    sequences = probe_sequences(model.vocab_size, model.max_positions)
    expected = model.eager_logits(sequences)  # Before loading, so that the two never share the memory.
    report = _load(model, module, context, role)
    check_against_eager(model.name, context, run_sequences(module, context, sequences)["logits"], expected)
    disk_cache.write(key, b"")
    return report


def compile_model(model: Exportable, context: Context, role: str) -> tuple[GraphModule, list[PassReport]]:
    """Transformers' modules may do anything, so their graphs are checked. A head's module is ours."""
    module, report = structure(model, context, role)
    if isinstance(model, CausalLMFactory):
        report += _load_and_check(model, module, context, role)
    else:
        report += _load(model, module, context, role)
    if slow := fallback_ops(module):
        message = f"{model.name} uses ops that have no native kernel, and run slowly row by row: {', '.join(slow)}"
        warnings.warn(message, AutodeployWarning, stacklevel=6)
    return module, report
