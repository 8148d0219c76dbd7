"""Every architecture that the sweep found to work goes through the GPU's fusion of row ops."""

import re

import pytest
import torch
import transformers

from autodeploy import LLM
from autodeploy.inspect import run_graph
from autodeploy.kernels import ops
from autodeploy.kernels.ops.region import NARROW, ROW_OPS
from autodeploy.transforms import calls
from autodeploy.transforms.fuse.experts import fuse_experts
from autodeploy.transforms.fuse.regions import fuse_regions
from autodeploy.transforms.fuse.rotations import fuse_rotations
from autodeploy.transforms.fuse.tails import fuse_tails
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.pipeline import run_passes
from tests.end_to_end.architectures.sweep import WORKS
from tests.end_to_end.architectures.tiny import DEPTHS, LAYERS, tiny_of
from tests.paths import ROOT
from tests.runtime.gpu.emulation import emulated

ROWS = [row for row in (ROOT / "docs/reference/models.md").read_text().splitlines() if row.startswith(f"| {WORKS}")]
TYPES = [name for row in ROWS for name in re.findall(r"`(\S+)`", row)]


def without_repeated_layers(model):
    """If the last two layers are of the kinds of the first two, leaving them out halves the time to export."""
    config = model.config
    stacks = [part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == LAYERS]
    lists = {name: given for name, given in vars(config).items() if isinstance(given, list) and len(given) == LAYERS}
    kinds = [repr([per_layer[layer] for per_layer in (*stacks, *lists.values())]) for layer in range(LAYERS)]
    is_plain = len(stacks) == 1 and not config.sub_configs and vars(config).keys() & DEPTHS == {"num_hidden_layers"}
    if is_plain and set(kinds[2:]) <= set(kinds[:2]):
        del stacks[0][2:]
        config.update({"num_hidden_layers": 2} | {name: given[:2] for name, given in lists.items()})
    return model


def logits_of(llm):
    [ranking] = calls(llm.graphs["step"], ops.top_logprobs)
    values = {}
    run_graph(llm, "step", [7, 3], watch=values.__setitem__)
    return values[ranking.args[0]]


def test_the_list_is_that_of_the_sweep():
    assert len(TYPES) > 140 and {"llama", "longcat_flash"} <= set(TYPES)


@pytest.mark.filterwarnings("ignore:.*have no native kernel")
@pytest.mark.parametrize("model_type", TYPES)
def test_the_fused_step_agrees_with_the_unfused_one(model_type, tmp_path):
    """Its regions run in Triton's interpreter, and all else on the CPU."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    without_repeated_layers(tiny_of(model_type)).save_pretrained(tmp_path)
    with LLM(tmp_path, dtype="float32", transforms={"check": False}, max_seq_len=16, max_batch_size=1) as llm:
        step, unfused = llm.graphs["step"], logits_of(llm)
        run_passes([fuse_rotations, fuse_experts, fuse_regions, fuse_tails], step, Context(None), "step")
        with emulated():
            fused = logits_of(llm)
    assert {node.target for node in calls(step, *ROW_OPS)} <= {NARROW}
    torch.testing.assert_close(fused, unfused, atol=1e-4 * float(unfused.std()), rtol=0)
