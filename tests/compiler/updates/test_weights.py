"""After an update, an engine gives the bits of a new one on the same weights."""

import copy
import gc
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from autodeploy import SamplingParams
from autodeploy.factories.updates.configs import differences
from tests.adapters import adapted, save_adapter
from tests.compiler.updates.engines import answers, answers_and_drafts, engine, save_trained, tensors_of
from tests.end_to_end.architectures.tiny import tiny_of
from tests.end_to_end.test_extending import MEDUSA, medusa_tensors, save_head
from tests.factories.drafters.heads.made import HEADS, save_narrow_target
from tests.factories.drafters.methods.mtp.assistants import save_gemma
from tests.factories.drafters.methods.mtp.made import save_with_head
from tests.llava import conversation, picture, save_llava
from tests.models import edit_config, outcome, save_edited, save_tiny, tiny_model
from tests.paths import TEST_DATA
from tests.tiers import thorough

QUANTIZED = TEST_DATA / "quantized"
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "num_hidden_layers": 2}


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """Its embedding is tied, and its fused projections have biases."""
    return save_tiny(tmp_path_factory.mktemp("biased"), attention_bias=True, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def trained(biased, tmp_path_factory):
    return save_trained(biased, tmp_path_factory.mktemp("trained"))


@pytest.mark.parametrize("quantization", [None, "int4", thorough("int8"), thorough("fp8")])
def test_a_dense_model_with_a_head_that_borrows_its_matrices(narrow, heads, tmp_path, quantization):
    """The first checkpoint is gone by then."""
    first, second = shutil.copytree(narrow, tmp_path / "first"), save_trained(narrow, tmp_path / "second")
    llm = engine(first, heads["eagle"], quantization=quantization)
    before = answers_and_drafts(llm)
    shutil.rmtree(first)
    addresses = [tensor.data_ptr() for tensor in llm.graphs["step"].buffers()]
    assert llm.update_weights(second) == llm.weights_version == 1
    expected = answers_and_drafts(engine(second, heads["eagle"], quantization=quantization))
    assert answers_and_drafts(llm) == expected != before
    assert [tensor.data_ptr() for tensor in llm.graphs["step"].buffers()] == addresses


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_experts_with_a_head_all_at_once_and_one_by_one(heads, tmp_path, quantization):
    first = save_narrow_target(tmp_path / "first", "qwen3_moe", head_dim=16, **_EXPERTS)
    llm = engine(first, heads["eagle"], quantization=quantization)
    before = answers_and_drafts(llm)

    def is_picked(name):
        return name.endswith(("experts.1.up_proj.weight", "experts.3.down_proj.weight"))

    second = save_trained(first, tmp_path / "second", is_picked)
    llm.update_weights({name: tensor for name, tensor in tensors_of(second).items() if is_picked(name)})
    assert answers_and_drafts(llm) == answers_and_drafts(engine(second, heads["eagle"], quantization=quantization))
    with pytest.raises(ValueError, match=r"unexpected tensors: model\.layers\.0\.mlp\.experts\.4\.up_proj"):
        llm.update_weights({"model.layers.0.mlp.experts.4.up_proj.weight": torch.zeros(40, 64)})
    assert answers_and_drafts(llm) != before
    llm.update_weights(load(first))  # In memory, the experts are stacked.
    assert answers_and_drafts(llm) == before


@pytest.mark.parametrize("family", ["qwen3_5_text", thorough("deepseek_v3"), thorough("nemotron_h")])
def test_a_checkpoint_brings_its_mtp_head(tmp_path, family):
    """The first family is a hybrid, whose load folds its decays and its norms."""
    save_with_head(first := tmp_path / "first", family)
    second, mtp = save_trained(first, tmp_path / "second"), {"method": "mtp"}
    llm, original = engine(first, mtp), tensors_of(first)
    before, expected = answers_and_drafts(llm), answers_and_drafts(engine(second, mtp))
    llm.update_weights(second)
    assert answers_and_drafts(llm) == expected != before
    assert llm.update_weights(first, drafter=True) == 1
    assert answers(llm) == expected[0] and answers_and_drafts(llm) != expected
    llm.update_weights(original)
    assert answers_and_drafts(llm) == before


@pytest.mark.parametrize("options", [{}, thorough({"dtype": "float16"}), {"quantization": "int4"}])
@pytest.mark.parametrize(
    "name", ["self_attn.q_proj.weight", "self_attn.k_proj.bias", "up_proj.weight", "tokens.weight"]
)
def test_one_part_of_what_is_fused_or_tied(biased, tmp_path, name, options):
    changed = save_trained(biased, tmp_path, lambda key: key.endswith(name))
    llm = engine(biased, **options)
    before = answers(llm)
    some = {key: tensor for key, tensor in tensors_of(changed).items() if key.endswith(name)}
    llm.update_weights({key.replace("model.embed_tokens", "lm_head"): tensor for key, tensor in some.items()})
    assert answers(llm) == answers(engine(changed, **options)) != before


def _through_one_buffer(model):
    """As a trainer that gathers each weight in turn."""
    buffer = torch.empty(2**15)
    for name, parameter in model.named_parameters():
        yield name, buffer[: parameter.numel()].view_as(parameter).copy_(parameter.detach())


def _in_ddp(model):
    wrapper = torch.nn.Module()
    wrapper.module = model
    return wrapper


def test_every_form_of_source(biased, trained, tmp_path):
    llm, model, expected = engine(biased), load(trained, use_cache=False), answers(engine(trained))
    save_file(tensors_of(trained), tmp_path / "model.safetensors")
    compiled = _in_ddp(torch.compile(model, backend="eager"))
    files = str(trained), tmp_path, tmp_path / "model.safetensors"
    for source in (*files, model, compiled, compiled.state_dict(), _through_one_buffer(model)):
        llm.update_weights(biased)
        with torch.inference_mode():
            llm.update_weights(source)
        assert answers(llm) == expected


def test_float32_masters_are_rounded_unless_float32_was_asked_for(trained, tmp_path):
    model = load(trained)
    stored = save_tiny(tmp_path, dtype=torch.bfloat16, attention_bias=True, tie_word_embeddings=True)
    llm = engine(stored, dtype="bfloat16")
    llm.update_weights(model)
    assert answers(llm) == answers(engine(trained, dtype="bfloat16"))
    exact = engine(stored, dtype="float32")
    with pytest.raises(ValueError, match="would be rounded to bfloat16"):
        exact.update_weights(model)
    assert exact.update_weights(load(stored, dtype=torch.float32)) == 1


def test_an_engine_keeps_no_model_that_it_was_given(trained):
    first, second = tiny_model(attention_bias=True, tie_word_embeddings=True), load(trained)
    llm, weights = engine(first), [weakref.ref(model.lm_head.weight.untyped_storage()) for model in (first, second)]
    llm.update_weights(second)
    del first, second
    gc.collect()
    assert not any(weight() is not None for weight in weights)
    assert answers(llm) == answers(engine(trained, skip_tokenizer_init=True))


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True, "modules_to_save": ["model.norm"]}, {"trainable_token_indices": [*range(99)]}]
)
def test_a_peft_model_is_merged_and_left_as_it_was(biased, tmp_path, options):
    model = adapted(load(biased), tmp_path / "adapter", target_modules=["q_proj", "down_proj"], **options)
    state = copy.deepcopy(model.state_dict())
    llm = engine(biased)
    before = answers(llm)
    with model.disable_adapter():
        llm.update_weights(model)
    assert answers(llm) == before
    with pytest.raises(ValueError, match="started without adapter="):
        llm.update_weights(model.state_dict())
    with pytest.raises(ValueError, match=r"started without adapter=|Merge the adapter into its base"):
        llm.update_weights(tmp_path / "adapter")
    llm.update_weights(model)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert answers(llm) == answers(engine(tmp_path / "merged"))


@pytest.mark.thorough
def test_an_engine_of_a_peft_model_takes_its_layers_only_as_they_were_set(biased, tmp_path):
    def peft_model(**options):
        return adapted(load(biased), tmp_path, target_modules=["v_proj"], **options)

    llm = engine(first := peft_model())
    before = answers(llm)
    llm.update_weights(second := peft_model(seed=2))
    assert answers(llm) != before
    with pytest.raises(ValueError, match=r"scaled by 4\.0 in the given PeftModel\w*, and 'default' scaled by 2\.0"):
        llm.update_weights(peft_model(lora_alpha=16))
    with second.disable_adapter(), pytest.raises(ValueError, match="is disabled in"):
        llm.update_weights(second)
    second.merge_adapter()
    with pytest.raises(ValueError, match="is merged in"):
        llm.update_weights(second)
    llm.update_weights(first)
    assert answers(llm) == before


def test_an_engine_with_an_adapter_takes_a_new_one_and_a_new_base(biased, trained, tmp_path):
    """DoRA's gains depend on both, and the adapter's own norms outlast the base's."""
    options = {"use_dora": True, "modules_to_save": ["model.norm"]}
    first, second = tmp_path / "first", tmp_path / "second"
    model = save_adapter(biased, first, **options)
    save_adapter(biased, second, seed=2, **options)
    llm = engine(biased, adapter=first)
    before, expected = answers(llm), answers(engine(biased, adapter=second))
    llm.update_weights(second)
    assert answers(llm) == expected != before
    llm.update_weights(trained)
    assert answers(llm) == answers(engine(trained, adapter=second))
    llm.update_weights(model)
    assert answers(llm) == before
    llm.update_weights(load_file(second / "adapter_model.safetensors"))
    assert answers(llm) == expected
    save_adapter(biased, tmp_path / "wider", rank=8, **options)
    with pytest.raises(ValueError, match="has the rank 8"):
        llm.update_weights(tmp_path / "wider")
    assert answers(llm) == expected


def test_a_new_head_may_draft_other_tokens(narrow, tmp_path):
    def renumber(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].flip(0)
        tensors["d2t"] = 4 * torch.arange(64).flip(0) - torch.arange(64)
        tensors["fc.weight"] = -tensors["fc.weight"]

    first = HEADS["eagle3"].save(tmp_path / "first")
    second = save_edited(first, tmp_path / "second", renumber)
    llm = engine(narrow, first)
    before = answers_and_drafts(llm)
    shutil.rmtree(first)
    assert llm.update_weights(second, drafter=True) == 0
    assert answers_and_drafts(llm) == answers_and_drafts(engine(narrow, second)) != before
    for other, message in (("eagle3-embedding", "has its own model.embed_tokens"), ("eagle3-biases", "hidden_act")):
        with pytest.raises(ValueError, match=message):
            llm.update_weights(HEADS[other].save(tmp_path / other), drafter=True)


@pytest.mark.parametrize("kind", ["draft_model", thorough("dflash"), thorough("medusa")])
def test_other_drafters(narrow, heads, tmp_path, kind):
    first = heads.get(kind, narrow)
    if kind == "medusa":
        (first := tmp_path / "first").mkdir()
        save_head(first, medusa_tensors(), **MEDUSA)
    second = save_trained(first, tmp_path / "second")
    llm = engine(narrow, {"model": first, "method": kind})
    before = answers_and_drafts(llm)
    llm.update_weights(tensors_of(second), drafter=True)
    assert answers_and_drafts(llm) == answers_and_drafts(engine(narrow, {"model": second, "method": kind})) != before
    llm.update_weights(first, drafter=True)
    assert answers_and_drafts(llm) == before


@pytest.mark.thorough
def test_an_assistant_follows_the_targets_embedding(tmp_path):
    save_gemma(first := tmp_path / "first", has_clusters=True)
    second = save_trained(first, tmp_path / "second")
    assistant = save_trained(first / "assistant", tmp_path / "assistant")
    llm = engine(first, first / "assistant")
    llm.update_weights(second)
    llm.update_weights(assistant, drafter=True)
    assert answers_and_drafts(llm) == answers_and_drafts(engine(second, assistant))


def test_a_quantised_checkpoint_takes_only_its_own_format(tmp_path):
    def rescale(tensors):
        tensors |= {name: tensor * 1.25 for name, tensor in tensors.items() if name.endswith("k_proj.scales")}

    first = QUANTIZED / "gptq-act-order"
    second, llm = save_edited(first, tmp_path, rescale), engine(first)
    before = answers(llm)
    llm.update_weights({name: tensor for name, tensor in tensors_of(second).items() if "k_proj" in name})
    expected = answers(engine(second))
    assert answers(llm) == expected != before
    name, index = next(pair for pair in tensors_of(first).items() if pair[0].endswith("o_proj.g_idx"))
    floats = {name.replace("g_idx", "weight"): torch.zeros(len(index), len(index))}
    reordered = tensors_of(first) | {name: index.flip(0)}
    for source, message in ((QUANTIZED / "gptq-8-bit", "is given as"), (floats, "is given as"), (reordered, "g_idx")):
        with pytest.raises(ValueError, match=message):
            llm.update_weights(source)
    assert answers(llm) == expected


@pytest.mark.thorough
def test_a_gguf_file_and_its_head():
    file = QUANTIZED / "gguf" / "qwen35.gguf"
    llm = engine(file, {"method": "mtp"}, skip_tokenizer_init=True)
    before = answers(llm)
    llm.sleep(2)
    llm.update_weights(file)
    llm.update_weights(file, drafter=True)
    llm.wake_up()
    assert answers(llm) == before
    with pytest.raises(ValueError, match="model_type"):
        llm.update_weights(QUANTIZED / "gguf" / "llama3.gguf")


def test_the_scales_of_an_fp8_cache(tmp_path):
    def with_scales(name, scale):
        keys = [key for key in tensors_of(QUANTIZED / "fp8") if key.endswith("k_proj.weight")]
        scales = {key.replace("k_proj.weight", "k_scale"): torch.tensor(scale) for key in keys}
        return save_edited(QUANTIZED / "fp8", tmp_path / name, lambda tensors: tensors.update(scales)), scales

    (first, _), (second, scales) = with_scales("first", 0.03), with_scales("second", 0.011)
    llm, unscaled = engine(first, kv_cache_dtype="fp8"), engine(QUANTIZED / "fp8", kv_cache_dtype="fp8")
    before = answers(llm)
    llm.update_weights(scales)
    assert answers(llm) == answers(engine(second, kv_cache_dtype="fp8")) != before
    llm.update_weights(QUANTIZED / "fp8")
    assert answers(llm) == answers(unscaled)
    with pytest.raises(ValueError, match="started without the KV cache's scales"):
        unscaled.update_weights(first)


def test_images_are_embedded_by_the_new_tower_even_for_a_request_that_was_made_before(tmp_path):
    save_llava(first := tmp_path / "first", num_hidden_layers=1)
    second = save_trained(first, tmp_path / "second", lambda name: "language_model" not in name)
    chat, params = conversation(picture(0), "What is it?"), SamplingParams(max_tokens=4, logprobs=2)
    llm = engine(first)
    before, client = outcome(llm.chat(chat, params)[0]), llm.engine_client
    early = client.prepare(llm._encode_chat(chat, params), params, streaming=False)
    llm.update_weights(second)
    client.submit(early.sequences)
    expected = outcome(engine(second).chat(chat, params)[0])
    assert outcome(early.stream.result()) == outcome(llm.chat(chat, params)[0]) == expected != before


def test_a_routers_jitter_is_no_setting_of_training_alone():
    """PhiMoE masks its experts by it in eval mode."""
    new, own = {"router_jitter_noise": 0.4, "router_aux_loss_coef": 0.1}, {"router_jitter_noise": 0.01}
    assert differences(new, [own]) == {"router_jitter_noise": (0.4, 0.01)}


def test_what_does_not_fit_changes_nothing(biased, trained, tmp_path):
    llm, good = engine(biased), list(tensors_of(trained).items())
    before, name = answers(llm), "model.layers.1.mlp.down_proj.weight"
    rest = [pair for pair in good if pair[0] != name]
    other_rope = edit_config(shutil.copytree(trained, tmp_path / "rope"), rope_parameters={"rope_theta": 5.0})
    cut = shutil.copytree(trained, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    refused = [
        ("unexpected tensors: lm_haed.weight", iter([*good, ("lm_haed.weight", torch.zeros(256, 64))])),
        (r"has shape \[88, 64\], not \[64, 88\]", [*rest, (name, torch.zeros(88, 64))]),
        ("not floating-point", [*rest, (name, torch.zeros(64, 88, dtype=torch.int32))]),
        ("meta device", [*rest, (name, torch.zeros(64, 88, device="meta"))]),
        ("must be a tensor", [*rest, (name, [1.0])]),
        ("given twice", [*good, good[0]]),
        ("one tied tensor", [*good, ("lm_head.weight", torch.zeros(256, 64))]),
        ("nothing in the given tensors", []),
        ("no such pair", [torch.zeros(2)]),
        ("source must be", 3),
        ("rope_theta is 5.0, not 10000", other_rope),
        ("rms_norm_eps is 0.1", tiny_model(attention_bias=True, tie_word_embeddings=True, rms_norm_eps=0.1)),
        ("initializer_range", tiny_model(attention_bias=True, tie_word_embeddings=True, initializer_range=0.5)),
        ("model_type is 'gpt2'", tiny_of("gpt2")),
        ("truncated or damaged", cut),
    ]
    for message, source in refused:
        with pytest.raises(ValueError, match=message):
            llm.update_weights(source)
    with pytest.raises(FileNotFoundError):
        llm.update_weights(tmp_path / "absent")
    with pytest.raises(ValueError, match="this one has none"):
        llm.update_weights(trained, drafter=True)
    assert (answers(llm), llm.weights_version, llm.engine_client.failure) == (before, 0, None)
    harmless = {"use_cache": False, "eos_token_id": 7, "attention_dropout": 0.1, "trained_by": "someone"}
    assert llm.update_weights(edit_config(shutil.copytree(trained, tmp_path / "harmless"), **harmless)) == 1
