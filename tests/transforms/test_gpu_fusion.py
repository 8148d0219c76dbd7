"""The passes that only a GPU's step goes through."""

import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.compat.options import engine_config
from autodeploy.inspect.inspection import Inspection
from autodeploy.inspect.listing import listing, op_name
from autodeploy.kernels import ops
from autodeploy.transforms import calls, module_name
from autodeploy.transforms.ir.edit import add_attribute, emit, emit_filled
from autodeploy.transforms.ir.fused_region import fused_region
from autodeploy.transforms.pipeline import GPU, OPTIONAL
from tests.end_to_end.architectures.tiny import tiny_of
from tests.models import save_tiny, solo
from tests.runtime.gpu.emulation import emulated
from tests.runtime.gpu.engine_checks import QUANTIZED, on_gpu

NAMES = [transform.__name__ for transform in GPU if transform.__name__ in OPTIONAL]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)


def step_of(model, **options):
    with emulated():
        config = engine_config(model, {"device": "cuda", **options})
        return Inspection(config, keep_listings=False).steps["step"]


def rounded(step):
    """The type of each result that is not float32, under its module's name."""
    types = {module_name(node): node.kwargs["dtype"] for node in step.graph.nodes if "dtype" in node.kwargs}
    for call in regions(step):
        for result, operand in zip(call.users, fused_region(call).operands, strict=True):
            if operand.dtype != torch.float32:
                types[module_name(result)] = operand.dtype
    return types


def regions(step):
    return [node for node in step.graph.nodes if fused_region(node)]


def members(call):
    return [member.op for member in fused_region(call).region.members]


@pytest.mark.parametrize(
    ("options", "dtype"), [({"dtype": "float16"}, torch.float16), ({"quantization": "int8"}, torch.bfloat16)]
)
def test_what_only_products_read_is_rounded_to_their_operand(target, options, dtype):
    """The projections that attention, a residual sum or the sampler reads stay in float32."""
    in_layer = "input_layernorm", "self_attn", "post_attention_layernorm", "mlp.gate_up"
    assert rounded(step_of(target, **options)) == dict.fromkeys(["norm", *(f"layers.0.{n}" for n in in_layer)], dtype)


def test_float32_rounds_nothing_and_still_rotates_in_attention(target):
    step = step_of(target, dtype="float32")
    [attention] = calls(step, ops.FUSED[ops.paged_attention])
    assert [members(angle.args[0]) for angle in attention.kwargs["angles"]] == [[ops.rope_angles]] * 2
    assert (rounded(step), calls(step, ops.rope)) == ({}, [])


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return save_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", num_hidden_layers=1, **experts)


def test_a_result_whose_readers_differ_in_type_is_not_rounded(moe):
    """Its norm feeds the router's product and the experts."""
    norm = "layers.0.post_attention_layernorm"
    assert rounded(step_of(moe, dtype="float16"))[norm] == torch.float16
    unrounded = {"pack_weights": {"unrounded": ["*.mlp.gate.weight"]}}
    assert norm not in rounded(step_of(moe, dtype="float16", quantization="int8", transforms=unrounded))


def test_experts_share_their_routes_and_apply_their_activation(moe):
    first, second = calls(step_of(moe, dtype="bfloat16"), ops.FUSED[ops.packed_expert_linear])
    assert first.kwargs["routes"] is second.kwargs["routes"] and second.args[0] is first
    assert (first.kwargs["tail"], first.kwargs["pairs"]) == ("mul(silu(x), y)", [0, 32, 1])
    [reader] = second.users
    assert members(reader) == [ops.take_columns, ops.mul, ops.reduce_columns, ops.add_rms_norm]


@pytest.mark.parametrize(("model_type", "skips"), [("llama4_text", True), ("deepseek_v3", False)])
def test_only_experts_whose_inputs_a_router_has_masked_look_for_zeros(model_type, skips, tmp_path):
    """Latent attention has an expert for each head, and needs them all."""
    tiny_of(model_type).config.save_pretrained(tmp_path)
    products = calls(step_of(tmp_path), ops.packed_expert_linear, ops.FUSED[ops.packed_expert_linear])
    assert {node.kwargs.get("skips_zeros", True) for node in products if node.args[1].op == "get_attr"} == {skips}


def test_the_soft_cap_of_the_logits_is_a_tail_of_the_output_layer(tmp_path):
    tiny_of("gemma2", final_logit_softcapping=30.0).config.save_pretrained(tmp_path)
    tails = {module_name(node): node.kwargs["tail"] for node in step_of(tmp_path).graph.nodes if "tail" in node.kwargs}
    assert tails == {"lm_head": "mul(tanh(div(x, 30.0)), 30.0)"}


def test_layers_share_their_kernels_and_their_angles(tmp_path):
    tiny_of("gpt_oss").config.save_pretrained(tmp_path)
    by_module = {module_name(call): fused_region(call).region for call in regions(step_of(tmp_path))}
    assert by_module["layers.0.self_attn"] == by_module["layers.3.self_attn"]
    assert [member.args[1] for member in by_module["rotary_emb"].members if member.op is ops.unary] == ["cos", "sin"]


def test_a_wide_norm_ends_its_region_and_a_wide_scatter_starts_one(tmp_path):
    """Fused further, each took Triton minutes to compile."""

    def widen(module, context):
        [norm, *_] = calls(module, ops.rms_norm)
        x, width = norm.args[0], 64 * 512
        wide = emit(norm, ops.take_columns, x, add_attribute(module, norm, "starts", torch.zeros(512).long()), 64)
        wide = emit(norm, ops.rms_norm, wide, norm.args[1], None, 1e-5)
        wide = emit(norm, ops.put_columns, emit(norm, ops.unary, wide, "abs"), emit_filled(norm, 64, 3), x, False)
        norm.update_arg(0, emit(norm, ops.reduce_columns, wide, width // 64, 64, "sum"))

    model = save_tiny(tmp_path, num_hidden_layers=1)
    step = step_of(model, transforms={"widen": {"run": widen, "before": "isolate_fallbacks"}})
    expected = [[ops.take_columns, ops.rms_norm], [ops.unary], [ops.put_columns, ops.reduce_columns], [ops.rms_norm]]
    assert list(map(members, regions(step)[:4])) == expected


def test_a_listing_shows_a_regions_members(moe):
    [router] = [entry for entry in listing(step_of(moe)) if entry.module == "layers.0.mlp.gate" and entry.body]
    assert router.op == "FusedRegion" and len(router.body) > 8
    assert any("top_columns(" in line and line.endswith("# layers.0.mlp.gate") for line in router.lines()[1:])


def test_a_rotation_that_another_op_reads_stays_apart(target):
    step = step_of(target, transforms=dict.fromkeys(NAMES, False))
    [attention] = calls(step, ops.paged_attention)
    with step.graph.inserting_before(attention):
        step.graph.call_function(ops.add, attention.args[1:3])
    assert (GPU[0](step, None), len(calls(step, ops.rope))) == (0, 2)


def test_an_engine_reports_them_and_they_change_no_bit(moe):
    options, params = {"dtype": "bfloat16", "max_num_tokens": 2}, SamplingParams(max_tokens=2, logprobs=3)
    with emulated():
        fused = on_gpu(moe, **options)
        apart = on_gpu(moe, transforms=dict.fromkeys(NAMES, False), **options)
        assert solo(fused, [[1, 2]], params) == solo(apart, [[1, 2]], params)
    matches = {entry.name: entry.matches for entry in fused.report}
    assert all(matches[name] for name in NAMES)
    for llm in (apart, LLM(moe, **options)):
        assert not calls(llm.graphs["step"], *ops.FUSED.values()) and not regions(llm.graphs["step"])
        assert not {entry.name for entry in llm.report} & set(NAMES)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its products are split when they are coded, but for the down projection."""
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 64}
    return save_tiny(tmp_path_factory.mktemp("wide"), "qwen2", num_hidden_layers=1, intermediate_size=32, **sizes)


def in_parts(step):
    return {module_name(node) for node in step.graph.nodes if node.kwargs.get("in_parts")}


def test_norms_and_attention_add_the_splits_and_the_sampler_does_not(wide):
    assert in_parts(step_of(wide, quantization="int4")) == {"layers.0.self_attn.qkv", "layers.0.self_attn.o_proj"}
    assert not in_parts(step_of(wide, dtype="bfloat16"))


def test_only_a_norm_rounds_to_fp8(target):
    """The output layer is int8."""
    types = rounded(step_of(target, quantization="fp8"))
    in_fp8 = {name for name, dtype in types.items() if dtype == torch.float8_e4m3fn}
    assert in_fp8 == {"layers.0.input_layernorm", "layers.0.post_attention_layernorm"}
    assert {types[name] for name in ("norm", "layers.0.self_attn", "layers.0.mlp.gate_up")} == {torch.bfloat16}


@pytest.mark.parametrize(("model", "quantization"), [("wide", "int4"), ("target", "fp8")])
def test_they_change_no_bit_of_a_quantised_model(request, model, quantization):
    model, params = request.getfixturevalue(model), SamplingParams(max_tokens=1, logprobs=3)
    options = {"quantization": quantization, "max_num_tokens": 2}
    with emulated():
        fused = on_gpu(model, transforms={"check": False}, **options)
        apart = on_gpu(model, transforms=dict.fromkeys([*NAMES, "check"], False), **options)
        assert solo(fused, [[1, 2]], params) == solo(apart, [[1, 2]], params)
    assert in_parts(fused.graphs["step"])


def test_one_that_is_switched_off_is_not_in_the_compile_check(target, monkeypatch, tmp_path):
    def fuse_rounding(module, context):
        raise LookupError("a faulty fusion")

    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path))
    monkeypatch.setattr("autodeploy.transforms.pipeline.GPU", (GPU[0], fuse_rounding))
    with emulated():
        with pytest.raises(LookupError) as caught:
            on_gpu(target)
        on_gpu(target, transforms={"fuse_rounding": False})
    assert "run_probe" in [entry.name for entry in caught.traceback]


@pytest.mark.filterwarnings("ignore:.*keep their values in a wider format")
def test_attention_reads_projections_in_several_formats_without_joining_them():
    """As in a Q4_K_M file, whose value projections have more bits. Joining them would cost a launch."""
    step = step_of(QUANTIZED / "gguf/every-type-00001-of-00002.gguf")
    attention, *_ = calls(step, ops.FUSED[ops.paged_attention])
    products = {narrowed.args[0] for narrowed in attention.args[:3]}
    assert len(products) > 1 and set(map(op_name, products)) == {"packed_linear"}
