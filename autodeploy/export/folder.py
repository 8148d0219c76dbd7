"""Writes an export, which appears whole or not at all. docs/guide/export.md describes its files."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch.fx import GraphModule

from autodeploy.base.ambient import compiling
from autodeploy.base.log import logger
from autodeploy.base.staging import staging_folder
from autodeploy.compiler.build import open_drafter, open_target
from autodeploy.compiler.check import check_against_eager
from autodeploy.compiler.models import structure
from autodeploy.compiler.probe import probe_sequences
from autodeploy.core.config import EngineConfig
from autodeploy.export.graph import write_graph
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import outputs, shape
from autodeploy.transforms.settings import Pipeline

FORMAT = 1
# Runtimes fuse for themselves, and without these the weights keep their names.
_UNFUSED = {"fuse_qkv": False, "fuse_residual_norm": False}
# In this format, the KV cache's inputs and outputs hold each head's keys and values.
_EXPANDED = {"absorb_latent_attention": False}


def _logits(sequence: list[int], session: Any) -> np.ndarray:
    """In two chunks, so that the second reads the cache."""
    shapes = {graph_input.name: graph_input.shape for graph_input in session.get_inputs()}
    caches = {name: sizes for name, sizes in shapes.items() if name.startswith(("past_key", "past_value"))}
    feed = {name: np.zeros((heads, 0, width), np.float32) for name, (heads, _, width) in caches.items()}
    chunks = []
    for positions in np.array_split(np.arange(len(sequence)), 2):
        tokens = np.array(sequence)[positions]
        feed |= {"tokens": tokens, "positions": positions, "logit_rows": np.arange(len(positions))}
        feed |= {"past_positions": np.arange(positions[0]), "mask": positions[:, None] >= np.arange(positions[-1] + 1)}
        if "rope_lengths" in shapes:
            feed["rope_lengths"] = np.full_like(positions, len(sequence))
        logits, *presents = session.run(["logits", *(name.replace("past", "present") for name in caches)], feed)
        feed |= dict(zip(caches, presents, strict=True))
        chunks.append(logits)
    return np.concatenate(chunks)


def _check(model: CausalLMFactory, path: Path) -> None:
    logger.info("Checking %s in onnxruntime against transformers", path.name)
    sequences = probe_sequences(model.vocab_size, model.max_positions)
    expected, options = model.eager_logits(sequences), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.disable_prepacking", "1")  # The weights then stay mapped, not copied.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    actual = np.stack([_logits(sequence, session) for sequence in sequences])
    check_against_eager(model.name, torch.from_numpy(actual), expected)


def _token_ids(drafter: Any, module: GraphModule) -> torch.Tensor | None:
    if "logits" not in outputs(module):
        return None
    _, drafted, token_map = drafter.vocabulary
    columns = torch.arange(shape(outputs(module)["logits"])[1])
    return columns.where(columns < drafted, -1) if token_map is None else token_map


@compiling()
def _write(config: EngineConfig, folder: Path) -> None:
    target = open_target(config)
    tokenizer = target.load_tokenizer()
    if target.is_quantized:
        logger.warning("An export holds float32 weights, so those of %s are dequantised.", target.name)
    drafter: Any = open_drafter(config, target, tokenizer)
    if config.speculative_config and not drafter:
        raise ValueError(
            "drafts from the text have no graph to export: give --draft a model or a head, or leave it out"
        )
    aux_hidden_layers = drafter.aux_hidden_layers if drafter else ()
    models = {"target": target, **(drafter.parts if drafter else {})}
    for role, model in models.items():
        is_target = role == "target"
        context = Context(model.weights, aux_hidden_layers=aux_hidden_layers if is_target else (), graph=role)
        traced = model.with_traced_branches() if isinstance(model, CausalLMFactory) else model
        module, _ = structure(traced, context, Pipeline(_UNFUSED | _EXPANDED))
        path = folder / f"{role}.onnx"
        logger.info("Writing %s", path.name)
        write_graph(model.name, module, context, path, None if is_target else _token_ids(drafter, module))
        if isinstance(model, CausalLMFactory):
            _check(model, path)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    manifest = {
        "format": FORMAT,
        "graphs": {role: f"{role}.onnx" for role in models},
        "vocab_size": target.vocab_size,
        "max_seq_len": config.max_seq_len or target.max_positions,
        "rope_switches": target.rope_switches,
        "eos_token_ids": sorted(target.stop_ids(tokenizer)),
        "drafter": drafter and {**drafter.facts, "boundaries": aux_hidden_layers, "max_seq_len": drafter.max_seq_len},
    }
    (folder / "export.json").write_text(json.dumps(manifest, indent=2) + "\n")


def export_folder(config: EngineConfig, output: Path) -> list[Path]:
    output = output.expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise FileExistsError(f"{output} exists and is not an empty folder: give another, or remove it")
    output.parent.mkdir(parents=True, exist_ok=True)
    with staging_folder(output.parent) as staging:
        (staged := staging / "export").mkdir()
        _write(config, staged)
        for file in staged.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        staged.replace(output)
    return sorted(output.iterdir())
