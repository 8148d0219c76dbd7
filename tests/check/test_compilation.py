"""Planted faults in the compiler are found, with their layer and their pass."""

import pytest
import torch

from autodeploy.check import first_difference
from autodeploy.check.compilation import check_compilation
from autodeploy.check.deployment import Deployment
from autodeploy.check.prompts import default_prompts
from autodeploy.kernels import ops
from autodeploy.testing import assert_matches_transformers
from autodeploy.transforms import arguments, calls, emit, module_name, outputs, pipeline
from autodeploy.transforms.cache.paged_attention import insert_paged_attention
from autodeploy.transforms.step import splice
from tests.end_to_end.architectures.tiny import tiny_of
from tests.end_to_end.hybrids.made import save_hybrid
from tests.models import save_tiny
from tests.paths import TEST_DATA
from tests.tiers import thorough, usually_without

WINDOW = 150
QUANTIZED = TEST_DATA / "quantized"


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    sizes = {"num_hidden_layers": 3, "sliding_window": WINDOW, "max_position_embeddings": 512}
    return save_tiny(tmp_path_factory.mktemp("windowed"), "mistral", **sizes)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))


def verdict_of(model, **options):
    deployment = Deployment(model, options)
    return check_compilation(deployment, default_prompts(deployment))


def place(verdict):
    difference = verdict.details["first_difference"]
    return difference["layer"], difference["pass"]


def scale_a_module(module, context, *, name, factor=1.2):
    [*_, node] = (node for node in module.graph.nodes if module_name(node) == name and node.op == "call_function")
    users = list(node.users)
    scaled = emit(node.next, torch.ops.aten.mul.Tensor, node, factor)
    for user in users:
        user.replace_input_with(node, scaled)
    return 1


def test_a_sound_model_is_run_past_its_window(windowed):
    verdict = verdict_of(windowed)
    assert (verdict.status, verdict.details["windows"]) == ("passed", [WINDOW])
    assert verdict.details["tokens"] > WINDOW + 64
    assert 0 < verdict.details["error"] <= verdict.details["allowed"] < 0.02


@pytest.mark.filterwarnings("ignore:.*no native kernel")
@pytest.mark.parametrize(
    ("layer", "where", "options"),
    [
        (1, {}, {}),
        (2, {"after": "fuse_qkv"}, {"quantization": "int4"}),
        thorough(0, {"before": "insert_images"}, {"dtype": "float32"}),
        thorough(1, {"before": "isolate_fallbacks"}, {"dtype": "bfloat16"}),
    ],
)
def test_a_users_pass_that_changes_one_layer(windowed, layer, where, options):
    mine = {"run": scale_a_module, "name": f"layers.{layer}.mlp.down_proj", "factor": 1.5, **where}
    with pytest.raises(AssertionError, match=rf"Layer {layer} is the first that differs, after the pass mine\."):
        assert_matches_transformers(windowed, transforms={"mine": mine, "check": False}, **options)


def test_a_pass_that_changes_only_the_logits(windowed):
    def soften(module, context):
        output, logits = module.graph.output_node(), outputs(module)["logits"]
        output.replace_input_with(logits, emit(output, torch.ops.aten.div.Tensor, logits, 2.0))

    verdict = verdict_of(windowed, transforms={"soften": soften})
    assert place(verdict) == (None, "soften")
    assert "the final norm or the LM head differs" in verdict.findings[0]
    assert "LLM refuses it at start-up" in verdict.findings[1]


def test_a_window_one_token_too_wide_passes_start_up_and_is_found(windowed):
    def widen(module, context):
        calls(module, ops.attention)[1].update_arg(5, WINDOW + 1)

    verdict = verdict_of(windowed, transforms={"widen": {"run": widen, "after": "recognise_attention"}})
    assert place(verdict) == (1, "widen")
    [finding] = verdict.findings
    assert f"first differ at positions {WINDOW} to" in finding


def test_a_fault_in_the_kv_cache(windowed, monkeypatch, own_cache):
    def faulty(module, context):
        matches = insert_paged_attention(module, context)
        node = calls(module, ops.paged_attention)[2]
        index = [spec.name for spec in node.target._schema.arguments].index("scale")
        node.update_arg(index, 1.5 * arguments(node)[index])
        return matches

    faulty.__name__ = "insert_paged_attention"
    monkeypatch.setattr(pipeline, "CACHE", (faulty, *pipeline.CACHE[1:]))
    assert place(verdict_of(windowed)) == (2, "insert_paged_attention")


@pytest.mark.thorough
def test_a_kernel_that_departs_from_its_reference(windowed, monkeypatch):
    """A test cannot spoil a native kernel, so here it is the reference that departs."""
    real = ops.REFERENCES[ops.rope]
    monkeypatch.setitem(ops.REFERENCES, ops.rope, lambda *args: 1.1 * real(*args))
    monkeypatch.setattr(first_difference._Stages, "is_wrong", lambda *_: False)
    fault = {"run": scale_a_module, "name": "layers.1.mlp.down_proj"}
    verdict = verdict_of(windowed, transforms={"fault": fault})
    assert verdict.details["first_difference"]["kernel"] == "rope"
    assert "the kernel rope departs" in verdict.findings[0]


@pytest.mark.thorough
def test_a_commit_that_moves_nothing(windowed, monkeypatch, own_cache):
    monkeypatch.setattr(splice, "_commit", lambda *_: None)
    with pytest.raises(AssertionError, match="after a tree's commit"):
        assert_matches_transformers(windowed)


@pytest.mark.thorough
@pytest.mark.parametrize("after", ["simplify", "recognise_conv", "recognise_recurrence"])
def test_a_fault_in_a_hybrid(tmp_path, after):
    """Until they are recognised, its states are inputs and outputs of the graph."""
    mine = {"run": scale_a_module, "name": "layers.2.linear_attn.out_proj", "factor": 2.0, "after": after}
    assert place(verdict_of(save_hybrid(tmp_path, max_position_embeddings=64), transforms={"mine": mine})) == (
        2,
        "mine",
    )


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*no native kernel")
@pytest.mark.parametrize(
    "model_type", ["gpt2", "gemma3_text", "gpt_oss", "deepseek_v3", "llama4_text", "mamba2", "qwen3_next", "falcon_h1"]
)
def test_each_kind_of_model_passes_and_its_fault_is_placed(model_type, tmp_path):
    tiny_of(model_type).save_pretrained(tmp_path)
    assert_matches_transformers(tmp_path)

    def spoil_the_last_layer(module, context):
        gemms = [node for node in calls(module, ops.linear) if ".3." in f".{module_name(node)}"]
        return scale_a_module(module, context, name=module_name(gemms[-1]), factor=-2.0)  # A norm may follow.

    verdict = verdict_of(tmp_path, transforms={"mine": {"run": spoil_the_last_layer, "after": "lower_to_rows"}})
    assert place(verdict) == (3, "mine")


@pytest.mark.parametrize("name", usually_without(["awq", "mxfp4"], ["gguf/gemma3.gguf", "awq", "mxfp4"]))
def test_a_quantised_checkpoint_passes(name):
    assert_matches_transformers(QUANTIZED / name)
