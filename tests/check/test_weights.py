"""The check of the weights, and the reports that it is made from."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from autodeploy import CheckpointError
from autodeploy.check.deployment import Deployment
from autodeploy.check.training_signs import Look, look_of
from autodeploy.check.weights import check_weights
from autodeploy.factories import EagleDrafterFactory
from autodeploy.testing import assert_weights_load
from tests.adapters import adapted
from tests.factories.checkpoint.test_fine_tunes import saved_base
from tests.factories.drafters.heads.made import EMBEDDING, HEADS, Made
from tests.factories.drafters.heads.test_published_cases import DATA, MEANINGS, TARGET, assert_close, case
from tests.factories.drafters.methods.mtp.made import save_with_head
from tests.factories.drafters.other_tokenizer import save_with_other_tokenizer
from tests.models import save_edited, tiny_model
from tests.paths import TEST_DATA

QUANTIZED = TEST_DATA / "quantized"
DOWN = "model.layers.1.mlp.down_proj.weight"


def as_if_trained(tensors):
    """Training adds a few strong directions to a matrix."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            left, right = (torch.randn(size, 2, generator=generator) for size in tensor.shape)
            tensors[name] = tensor + 0.5 * tensor.std() * left @ right.T
    return tensors


@pytest.fixture(scope="module")
def trained(narrow, tmp_path_factory):
    return save_edited(narrow, tmp_path_factory.mktemp("trained"), as_if_trained)


def details(model, **options):
    verdict = check_weights(Deployment(model, options))
    assert not verdict.findings
    return verdict.details


def accounted(report):
    return sorted([*report["loaded"], *report["renamed"], *report["ignored"]])


def keys_in(file):
    with safe_open(file, "pt") as opened:
        return sorted(opened.keys())


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("shape", [(32, 32), (64, 192), (5000, 96), (3, 48, 1500)])
def test_initialisers_are_told_from_training(shape, seed):
    torch.manual_seed(seed)
    padded = torch.randn(shape)
    padded[..., 0, :] = 0
    for matrix in (torch.randn(shape) * 1e-3, torch.empty(shape).uniform_(-3, 3).bfloat16(), padded):
        assert look_of(matrix) is Look.RANDOM
    matrix = torch.randn(shape[-2:])
    assert look_of(as_if_trained({"": matrix})[""]) is not Look.RANDOM
    assert look_of(matrix * torch.rand(len(matrix), 1)) is not Look.RANDOM
    assert look_of(torch.zeros(shape)) is Look.CONSTANT


def test_every_key_of_a_target_and_its_head_is_accounted_for(narrow, heads):
    found = details(narrow, speculative_config={"model": heads["eagle3"]})
    assert found["target"]["loaded"] and accounted(found["target"]) == keys_in(narrow / "model.safetensors")
    head = found["drafter"]
    assert accounted(head) == keys_in(heads["eagle3"] / "model.safetensors")
    assert head["renamed"]["midlayer.mlp.up_proj.weight"] == "model.layers.0.mlp.up_proj.weight"
    assert (sorted(head["loaded"]), head["ignored"]) == (["lm_head.weight", "norm.weight"], ["t2d"])
    assert head["borrowed"] == {"model.embed_tokens.weight": "model.embed_tokens.weight"}


@pytest.mark.parametrize("scheme", ["gptq", "compressed-w8a8", "modelopt-nvfp4", "mxfp4", "nf4-nested"])
def test_codes_and_scales_go_by_their_stored_keys(scheme):
    report = details(QUANTIZED / scheme)["target"]
    assert accounted(report) == keys_in(QUANTIZED / scheme / "model.safetensors")
    assert report["renamed"]
    assert all(key.endswith(("input_scale", ".bias")) for key in report["ignored"])


def test_a_gguf_file_an_adapter_and_a_model_in_memory(tmp_path):
    report = details(QUANTIZED / "gguf" / "gemma3.gguf")["target"]
    assert (report["renamed"]["token_embd.weight"], report["ignored"]) == ("model.embed_tokens.weight", [])
    base = saved_base(tmp_path / "base")
    adapted(base, tmp_path / "adapter", use_dora=True)
    stored = keys_in(tmp_path / "base" / "model.safetensors") + keys_in(
        tmp_path / "adapter" / "adapter_model.safetensors"
    )
    assert accounted(details(tmp_path / "adapter")["target"]) == sorted(stored)
    model = tiny_model()
    assert details(model)["target"]["loaded"] == list(model.state_dict())


def test_an_adapter_that_adds_nothing_is_untrained(tmp_path):
    adapted(saved_base(tmp_path / "base"), tmp_path / "adapter", use_dora=True)
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = load_file(file)
    ups = [key for key in tensors if "lora_B" in key]
    for zeros, status in (([], "passed"), (ups[1:], "passed"), (ups, "failed")):
        save_file(tensors | {key: torch.zeros_like(tensors[key]) for key in zeros}, file)
        verdict = check_weights(Deployment(tmp_path / "adapter", {}))
        named = [key for key in verdict.details["target"]["untrained"] if "lora_" in key]
        assert (verdict.status, sorted(named)) == (status, sorted(zeros))


def test_an_mtp_heads_keys_are_ignored_only_while_it_is_unused(tmp_path):
    save_with_head(tmp_path)
    head_keys = [key for key in keys_in(tmp_path / "model.safetensors") if key.startswith("mtp.")]
    assert head_keys and sorted(details(tmp_path)["target"]["ignored"]) == head_keys
    found = details(tmp_path, speculative_config="auto")
    assert (found["target"]["ignored"], accounted(found["drafter"])) == ([], head_keys)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_tensor_that_is_not_finite_is_named(trained, tmp_path, value):
    assert_weights_load(trained)
    save_edited(trained, tmp_path, lambda tensors: tensors[DOWN][3, 4:6].fill_(value))
    with pytest.raises(AssertionError, match=rf"target has NaN or infinite values in {DOWN} \(2\)"):
        assert_weights_load(tmp_path)


def test_a_scale_that_is_not_finite_is_named(tmp_path):
    key = "model.layers.0.mlp.up_proj.scales"
    save_edited(QUANTIZED / "gptq", tmp_path, lambda tensors: tensors[key][0, 0].fill_(torch.nan))
    with pytest.raises(AssertionError, match=r"NaN or infinite values in model.layers.0.mlp.up_proj\."):
        assert_weights_load(tmp_path)


@pytest.mark.parametrize(("reset", "look"), [(torch.randn_like, "random"), (torch.zeros_like, "one value")])
def test_an_untrained_tensor_among_trained_ones_is_named(trained, tmp_path, reset, look):
    save_edited(trained, tmp_path, lambda tensors: tensors.update({DOWN: reset(tensors[DOWN])}))
    with pytest.raises(AssertionError, match=rf"look untrained \({look}.*\): {DOWN}\."):
        assert_weights_load(tmp_path)


def test_a_heads_random_embedding_is_named(trained, tmp_path):
    made = HEADS["eagle3"]
    tensors = as_if_trained(dict(made.tensors))
    assert_weights_load(Made(tensors, made.config).save(tmp_path / "sound"), trained)
    head = Made(tensors | EMBEDDING, made.config).save(tmp_path / "faulty")
    for target in (trained, None):
        with pytest.raises(AssertionError, match=r"drafter has tensors that look untrained .*: embed_tokens.weight\."):
            assert_weights_load(head, target)


def test_a_random_head_is_sound_only_beside_a_random_target(narrow, trained, heads):
    assert_weights_load(heads["eagle3"], narrow)
    with pytest.raises(AssertionError, match=r"drafter has tensors that look untrained .*fc.weight"):
        assert_weights_load(heads["eagle3"], trained)


def test_what_does_not_load_fails_the_assertion(narrow, tiny, heads, tmp_path):
    save_edited(narrow, tmp_path / "target", lambda tensors: tensors.pop(DOWN))
    save_edited(heads["eagle3"], tmp_path / "head", lambda tensors: tensors.pop("fc.weight"))
    for arguments, options, message in [
        ([tmp_path / "target"], {}, f"missing tensors: {DOWN}"),
        ([tmp_path / "head"], {}, "missing tensors: fc.weight"),
        ([heads["dflash"], tiny], {}, "was made for a target"),
        ([narrow], {"skip_loading_weights": True}, "were not loaded"),
    ]:
        with pytest.raises(AssertionError, match=message):
            assert_weights_load(*arguments, **options)


def test_a_speculative_config_adds_to_the_drafter_and_cannot_replace_it(tiny, tmp_path):
    drafter = save_with_other_tokenizer(tiny, tmp_path)
    with pytest.raises(AssertionError, match="another tokenizer"):
        assert_weights_load(drafter, tiny)
    assert_weights_load(drafter, tiny, speculative_config={"allow_tokenizer_mismatch": True})
    with pytest.raises(ValueError, match="the first argument is the drafter"):
        assert_weights_load(drafter, tiny, speculative_config={"model": tiny})


def test_a_wrong_argument_is_an_error_and_no_finding(narrow, heads, tmp_path):
    with pytest.raises(ValueError, match="dtype"):
        assert_weights_load(narrow, dtype="float8")
    with pytest.raises(ValueError, match="quantization"):
        assert_weights_load(heads["eagle"], quantization="int8")
    with pytest.raises(OSError, match=r"config\.json"):
        assert_weights_load(tmp_path)


@pytest.mark.parametrize("name", MEANINGS)
def test_any_head_runs_on_its_own_with_its_target(name):
    assert_weights_load(DATA / name)
    assert_weights_load(DATA / name, TARGET)
    (expected, tokens, _), factory = case(name), EagleDrafterFactory(DATA / name, target=TARGET)
    report = factory.load_or_random_init(head := factory.build_model("meta"), "cpu")
    assert {*report.sources, *report.borrowed} == head.state_dict().keys()
    assert list(factory.aux_hidden_layers) == [-1 if isinstance(layer, str) else layer for layer in MEANINGS[name][0]]
    features, count = expected["features"][None], len(tokens) - 1
    if "dflash" in name:
        positions = torch.arange(count + 4)[None]
        logits = head(torch.tensor([[tokens[-1], 127, 127, 127]]), positions[:, count:], features, positions[:, :count])
        assert_close(logits[0, 1:], expected["draft_logits"])
    else:
        hidden_states = features if "eagle1" in name else head.project(features)
        logits, _ = head(torch.tensor([tokens[1:]]), hidden_states=hidden_states)
        assert_close(logits[0, -1], expected["draft_logits"][0])


def test_a_head_borrows_from_a_target_in_memory(heads):
    model = tiny_model()
    factory = EagleDrafterFactory(heads["eagle"], target=model)
    report = factory.load_or_random_init(head := factory.build_model("meta"), "cpu")
    assert report.borrowed.keys() == {"model.embed_tokens.weight", "lm_head.weight"}
    assert torch.equal(head.lm_head.weight, model.lm_head.weight)
    assert head.lm_head.weight.data_ptr() != model.lm_head.weight.data_ptr()


def test_without_a_target_the_report_says_what_is_absent(heads):
    factory = EagleDrafterFactory(heads["eagle3"])
    report = factory.load_or_random_init(head := factory.build_model("meta"), "cpu")
    assert (report.absent, report.ignored) == (["model.embed_tokens.weight"], ["t2d"])
    assert sorted([*report.loaded, *report.renamed, "t2d"]) == sorted(load_file(heads["eagle3"] / "model.safetensors"))
    with pytest.raises(CheckpointError, match="target="):
        head(torch.zeros(1, 1, dtype=torch.int64), hidden_states=torch.zeros(1, 1, 64))
    with pytest.raises(ValueError, match="target="):
        _ = factory.aux_hidden_layers
