"""Takes one model, or one part of a drafter, to a graph that has its weights but as yet no KV cache."""

import dataclasses
import time

from torch.fx import GraphModule

from autodeploy.base import disk_cache, progress
from autodeploy.base.errors import UnsupportedModelError, warn_caller
from autodeploy.base.log import logger
from autodeploy.compiler.check import CompileCheck
from autodeploy.compiler.graph_cache import load_graph, store_graph
from autodeploy.core.interfaces import LOGITS, Exportable
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.kernels import native
from autodeploy.kernels.adapter_weights import AdapterWeights
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import outputs, shape
from autodeploy.transforms.lower.isolate_fallbacks import fallback_ops
from autodeploy.transforms.pipeline import REQUIRED, PassReport, run_passes
from autodeploy.transforms.settings import Pipeline


def _cache_key(model: Exportable, context: Context, pipeline: Pipeline) -> list[object] | None:
    if pipeline.key is None or (definition := model.structure_key()) is None:
        return None
    share = context.ranks and (context.rank, context.ranks.size)
    return [definition, pipeline.key, context.image_entry, share, context.adapter_room is not None]


def structure(model: Exportable, context: Context, pipeline: Pipeline) -> tuple[GraphModule, list[PassReport]]:
    """The graph before it has weights."""
    key = _cache_key(model, context, pipeline)
    if key and (cached := load_graph([key, context.aux_hidden_layers], context.graph)):
        return cached
    logger.info("Compiling %s", model.name)
    start = time.perf_counter()
    with progress.stage(f"Exporting {model.name}"):
        module = model.export()
    report = [PassReport(context.graph, "export", len(module.graph.nodes), time.perf_counter() - start)]
    if pipeline.watch:
        pipeline.watch(context.graph, "export", module)
    required = REQUIRED if isinstance(model, CausalLMFactory) else {}
    passes = pipeline.enabled(pipeline.structure)
    try:
        with progress.stage(f"Running the passes on {model.name}", len(passes)) as stage:
            report += run_passes(
                stage.each(passes), module, context, context.graph, required=required, watch=pipeline.watch
            )
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{model.name} cannot be compiled: {error}") from error
    if key:
        store_graph([key, context.aux_hidden_layers], module, report)
    return module, report


def check_captured_width(target: CausalLMFactory, module: GraphModule, boundaries: tuple[int, ...]) -> None:
    if not boundaries:
        return
    widths = {name: shape(node)[-1] for name, node in outputs(module).items()}
    hidden_size = target.layout.hidden_size
    if widths["features"] != sum(widths["logits"] if boundary == LOGITS else hidden_size for boundary in boundaries):
        raise UnsupportedModelError(
            f"{target.name} cannot feed a head: the hidden states that it would read are not of the model's hidden "
            f"size, {hidden_size}, as with several residual streams (hyper-connections). A draft model would work"
        )


def _plan_packing(model: Exportable, module: GraphModule, context: Context, pipeline: Pipeline) -> list[PassReport]:
    with progress.stage(f"Reading the formats of {model.name}"):
        return pipeline.run(pipeline.before_loading, module, context)


def _load(model: Exportable, module: GraphModule, context: Context, pipeline: Pipeline) -> list[PassReport]:
    if not context.on_meta:
        logger.info("Loading %s", model.name)
    return pipeline.run(pipeline.weights[len(pipeline.before_loading) :], module, context)


def _log_warnings(lines: bytes, context: Context) -> None:
    """The compile cache keeps a check's warnings, since they hold for every start."""
    for line in lines.decode().splitlines() if not context.rank else ():
        logger.warning("%s", line)


def _load_and_check(
    model: CausalLMFactory, module: GraphModule, context: Context, pipeline: Pipeline
) -> list[PassReport]:
    graph_key = _cache_key(model, context, pipeline)
    arithmetic = [str(context.weight_format), str(context.cache_format), context.capability or native.active_isa()]
    key = ["checked", graph_key, model.weights_key(), arithmetic]
    earlier_warnings = None if graph_key is None else disk_cache.read(key)
    is_checked = earlier_warnings is not None
    if context.ranks.exchange(is_checked)[0] if context.ranks else is_checked:
        _log_warnings(earlier_warnings or b"", context)
        return _load(model, module, context, pipeline)
    logger.info("Running %s in transformers, to check against", model.name)
    check = CompileCheck(model, module, context)
    report = _load(model, module, context, pipeline)
    check.compare(module, pipeline)
    warnings = "\n".join(check.warnings).encode()
    _log_warnings(warnings, context)
    if graph_key and not context.rank:
        disk_cache.write(key, warnings)
    return report


def _own_adapter(model: Exportable, context: Context) -> AdapterWeights | None:
    if not isinstance(model, CausalLMFactory):
        return None
    if model.adapter and context.adapter_room:
        raise ValueError(
            f"enable_lora needs a model without an adapter, and this one has {model.adapter.name}. Give its base as "
            "the model, and the adapter in each request's lora_request, or in --lora-modules"
        )
    return model.adapter_weights()


def compile_model(
    model: Exportable, context: Context, role: str, pipeline: Pipeline | None = None
) -> tuple[GraphModule, list[PassReport]]:
    """A model's graph with its weights, and a report of each pass.

    Transformers' modules may do anything, so their graphs are checked. A fault in a head could only cost speed.
    """
    context = dataclasses.replace(context, graph=role, adapter=_own_adapter(model, context))
    pipeline = pipeline or Pipeline()
    module, report = structure(model, context, pipeline)
    if isinstance(model, CausalLMFactory):
        check_captured_width(model, module, context.aux_hidden_layers)
    report += _plan_packing(model, module, context, pipeline)
    if isinstance(model, CausalLMFactory) and pipeline.checks and not context.on_meta:
        report += _load_and_check(model, module, context, pipeline)
    else:
        report += _load(model, module, context, pipeline)
    if (slow := fallback_ops(module)) and not context.on_meta:
        warn_caller(f"{model.name} uses ops that have no native kernel, and run slowly row by row: {', '.join(slow)}")
    return module, report
