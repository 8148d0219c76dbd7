import pytest
import torch
from torch.fx import Graph

from autodeploy import LLM
from autodeploy.kernels import ops
from autodeploy.transforms import calls, module_name, weight_format
from autodeploy.transforms.ir.module_names import any_layer, fused_name, layer_name


def test_each_gemm_has_its_module_and_format_even_from_the_compile_cache(plain, tiny):
    inside = "self_attn.qkv", "self_attn.o_proj", "mlp.gate_up", "mlp.down_proj"
    expected = [*(f"layers.{layer}.{name}" for layer in range(4) for name in inside), "lm_head"]
    again = LLM(tiny)
    assert again.report[0].cached
    for graph in (plain.graphs["target"], again.graphs["target"], again.graphs["step"]):
        gemms = calls(graph, ops.packed_linear)
        assert list(map(module_name, gemms)) == expected
        assert set(map(weight_format, gemms)) == {"float32"}
        attention = calls(graph, ops.paged_attention)[2]
        assert (module_name(attention), weight_format(attention)) == ("layers.2.self_attn", None)


def test_a_node_from_plain_fx_and_its_fallback_take_the_module_of_their_input(tiny):
    def bend(module, context):
        gemm = next(node for node in calls(module, ops.linear) if module_name(node) == "layers.1.mlp.down_proj")
        with module.graph.inserting_after(gemm):
            bent = module.graph.call_function(torch.ops.aten.atan.default, (gemm,))
        gemm.replace_all_uses_with(bent, lambda user: user is not bent)

    with pytest.warns(match="atan"):
        llm = LLM(tiny, transforms={"bend": {"run": bend, "after": "recognise_linear"}, "check": False})
    [fallback] = llm.graphs["step"].graph.find_nodes(op="call_module")
    assert module_name(fallback) == "layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("names", "fused"),
    [
        ("a.q_proj a.k_proj a.v_proj", "a.qkv"),
        ("a.gate_proj a.up_proj", "a.gate_up"),
        ("in_proj_qkv in_proj_z", "in_proj_qkv_z"),
        ("a.q_a_proj a.kv_with_mqa", "a.q_a_proj+kv_with_mqa"),
        ("h.2.attn.qkv h.2.mlp.fc", "h.2.attn.qkv+mlp.fc"),
        ("h.0.k_proj h.0.v_proj h.1.k_proj h.1.v_proj", "h.*.kv"),
        ("h.0.mlp h.0.mlp.gate", "h.0.mlp"),
        ("fc fc", "fc"),
    ],
)
def test_the_name_of_fused_modules(names, fused):
    nodes = [Graph().placeholder("x") for _ in names.split()]
    for node, name in zip(nodes, names.split(), strict=True):
        node.meta["module"] = name
    assert fused_name(nodes) == fused


def test_only_a_whole_number_is_a_layers_index():
    assert [layer_name(name) for name in ("gpt2.h.12.mlp.0", "h.3", "ln_1")] == ["gpt2.h.12", "h.3", ""]
    assert any_layer("gpt2.h.12.mlp.0.w1") == "gpt2.h.*.mlp.0.w1"
