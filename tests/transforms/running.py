"""Runs one model's graph without a step around it."""

import copy
import dataclasses

import torch
from torch.fx import GraphModule

from autodeploy.runtime.executor import Executor
from autodeploy.transforms.cache.paged_attention import kv_cache_specs
from autodeploy.transforms.pipeline import CACHE, run_passes


def run_sequences(module, context, sequences):
    """The outputs for sequences of one length, from a graph that has weights but no cache yet.

    They run packed together in two chunks, so that the second reads the cache.
    """
    count = len(sequences)
    length = len(sequences[0])
    probe = GraphModule(module, copy.deepcopy(module.graph))
    page_counts = {spec.name: count for spec in kv_cache_specs(probe, context)}
    paged = dataclasses.replace(context, page_size=length, page_counts=page_counts)
    run_passes(CACHE, probe, paged, "check")
    executor = Executor(probe)
    chunks = []
    for start, end in ((0, length // 2), (length // 2, length)):
        tokens = torch.tensor(sequences)[:, start:end].flatten()
        positions = torch.arange(start, end).repeat(count)
        spans = torch.tensor([[index * (end - start), end - start, start, length] for index in range(count)])
        tables = torch.full((count, 1), -1), *[torch.arange(count)[:, None]] * len(page_counts)
        images = (tokens[:0], torch.empty(0, 1)) if context.image_entry else ()
        inputs = tokens, positions, *images, torch.arange(len(tokens)), spans, *tables
        chunks.append(executor(*inputs))
    return {name: torch.cat([chunk[name].unflatten(0, (count, -1)) for chunk in chunks], dim=1) for name in chunks[0]}
