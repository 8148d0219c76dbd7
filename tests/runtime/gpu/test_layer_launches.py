"""How many kernels a decoding layer launches, at real widths. Any op of torch's that computes or copies counts too."""

import collections

import pytest
import torch

from autodeploy.core.step_inputs import Axis
from autodeploy.runtime.gpu.blank_steps import blank_step
from autodeploy.runtime.gpu.buckets import Buckets, Variant
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.runner import queue_step
from autodeploy.transforms.ir.module_names import layer_name, module_name
from benchmarks.lib import families
from tests.runtime.gpu.launches import noting_launches
from tests.transforms.test_gpu_fusion import step_of

META = torch.device("meta")
MOST = {"Llama-3.1-8B": 9, "gemma-3-4b": 12, "Qwen3.5-0.8B": 12, "Qwen3-30B-A3B": 16, "gpt-oss-20b": 16}
ATTENTION = ["_write", "attend_together", "attend_apart"]


def four_layers(family, folder, **options):
    """The two in the middle are one of each kind. The first has no residual yet, and the last selects its rows."""
    fields = families.TWO_LAYERS[family]
    kinds = {"layer_types": fields["layer_types"] * 2} if "layer_types" in fields else {}
    return step_of(families.save_config(folder, fields | kinds | {"num_hidden_layers": 4}), **options)


def launches_by_layer(step, requests):
    launches, layer = collections.defaultdict(list), ""

    class Noting(Program):
        def _queue(self, node, *rest):
            nonlocal layer
            layer = layer_name(module_name(node))
            super()._queue(node, *rest)

    program, sizes = Noting(step, META), dict.fromkeys((Axis.ROWS, Axis.SEQUENCES, Axis.NODES), requests)
    inputs = blank_step(program.input_names, Buckets(512, 256, has_drafts=False), sizes, META)
    with noting_launches(lambda name: launches[layer].append(name)):
        queue_step([program], inputs, Variant(passes=0, ranked=0, tested=0, truncates=False))
    return launches["layers.1"], launches["layers.2"]


@pytest.mark.parametrize("options", [{}, {"quantization": "int4"}], ids=["bfloat16", "int4"])
@pytest.mark.parametrize("family", MOST)
def test_a_decoding_layer_stays_within_its_launches(family, options, tmp_path):
    step = four_layers(family, tmp_path, **options)
    for requests in (1, 64):
        for launches in launches_by_layer(step, requests):
            assert 7 <= len(launches) <= MOST[family], launches


@pytest.mark.parametrize("options", [{}, {"quantization": "int4"}], ids=["bfloat16", "int4"])
def test_adapters_take_two_launches_for_each_product(options, tmp_path):
    """The second also adds the product's splits and applies its gate."""
    step = four_layers("Llama-3.1-8B", tmp_path, enable_lora=True, max_loras=8, **options)
    product = ["_linear", "_shrink", "_expand"]
    assert launches_by_layer(step, 8)[0] == ["region", *product, *ATTENTION, *product, "region", *product, *product]


def test_experts_are_sorted_once_and_only_for_many_rows(tmp_path):
    step = four_layers("Qwen3-30B-A3B", tmp_path)
    until_routed = ["region", "_linear", "region", *ATTENTION, "_linear", "region", "_linear", "region"]
    assert launches_by_layer(step, 1)[0] == [*until_routed, "_experts", "_experts"]
    assert launches_by_layer(step, 24)[0][-4:] == ["region", "_sort", "_experts", "_experts"]
