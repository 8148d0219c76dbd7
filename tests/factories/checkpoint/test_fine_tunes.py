"""LoRA adapters as PEFT saves and runs them, and models that are already in memory."""

import copy
import gc
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from autodeploy import LLM, CheckpointError, SamplingParams, UnsupportedModelError
from autodeploy.factories.target.models import open_model
from tests.adapters import adapted
from tests.factories.checkpoint.layouts import edit_json
from tests.factories.checkpoint.quantized import checks
from tests.factories.checkpoint.quantized.originals import DATA, gguf_original, safetensors_original
from tests.models import (
    assert_matches_transformers,
    eager_logits,
    engine_logprobs,
    outcome,
    random_prompts,
    save_tokenizer,
    solo,
    speculative,
    tiny_model,
)
from tests.paths import TEST_DATA
from tests.tiers import thorough, usually_without
from tests.tokenizer_kinds import byte_level

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
GGUF = TEST_DATA / "quantized/gguf/gemma3.gguf"
TIED = {"tie_word_embeddings": True}
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*down_proj": 3, "down_proj": 5}}
# The base's config, and the adapter's.
CASES = {
    "rslora_patterns_biases": (
        {"attention_bias": True},
        {"use_rslora": True, "bias": "all", "target_modules": "all-linear", **PATTERNS},
    ),
    "dora": ({"attention_bias": True}, {"use_dora": True, "target_modules": ["v_proj", "up_proj", "embed_tokens"]}),
    "saved_head_unties": (TIED, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved_embedding_unties": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved_and_still_tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied_branches": (TIED, {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
    "scaled_embedding": ({"model_type": "gemma", "head_dim": 16}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "conv1d": ({"model_type": "gpt2"}, {"target_modules": ["c_attn", "c_fc"], "use_dora": True}),
}


def saved_base(folder, **config):
    model = tiny_model(**config)
    model.save_pretrained(folder)
    model.name_or_path = str(folder)
    return model


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    model = adapted(saved_base(folder / "base"), folder / "adapter")
    save_tokenizer(folder / "base")
    return folder / "base", folder / "adapter", model


@pytest.mark.parametrize("case", usually_without(["saved_embedding_unties", "tied_branches"], CASES))
def test_an_adapter_gives_pefts_logits(tmp_path, case):
    config, options = CASES[case]
    model = adapted(saved_base(tmp_path / "base", **config), tmp_path / "adapter", **options)
    assert_matches_transformers(LLM(tmp_path / "adapter", dtype="float32"), model)


def test_alone_beside_its_base_and_as_an_option(tuned, tmp_path):
    base, adapter, model = tuned
    for source in (base, adapter):
        shutil.copytree(source, tmp_path / "both", dirs_exist_ok=True)
    edit_json(tmp_path / "both/adapter_config.json", base_model_name_or_path="/moved")
    shutil.copy(base / "config.json", shutil.copytree(adapter, tmp_path / "with-config"))
    for name, options in ((tmp_path / "both", {}), (tmp_path / "with-config", {}), (base, {"adapter": adapter})):
        llm = LLM(name, dtype="float32", **options)
        assert_matches_transformers(llm, model)
        assert llm.tokenizer is not None
    assert_matches_transformers(LLM(base, dtype="float32"), tiny_model())


@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"], thorough(["embed_tokens"])])
def test_new_tokens_come_with_the_adapters_tokenizer(tmp_path, saved):
    base = saved_base(tmp_path / "base", **TIED)
    save_tokenizer(tmp_path / "base")
    base.resize_token_embeddings(len(tokenizer := byte_level()))
    model = adapted(base, tmp_path / "adapter", modules_to_save=saved)
    tokenizer.save_pretrained(tmp_path / "adapter")
    llm = LLM(tmp_path / "adapter", dtype="float32")
    assert_matches_transformers(llm, model)
    assert llm.generate("say no", SamplingParams(max_tokens=1))[0].prompt_token_ids == tokenizer.encode("say no")


def test_a_quantised_base_keeps_its_codes(tmp_path):
    base = checks.with_weights(gguf_original("gemma3"), open_model(GGUF).weights)
    without = copy.deepcopy(base)
    model = adapted(base, tmp_path, target_modules="all-linear", use_dora=True)
    llm = LLM(GGUF, adapter=tmp_path, kv_cache_dtype="float32")
    [prompt] = random_prompts(1, 20, 20)
    ids, logprobs = engine_logprobs(llm, prompt, 8)
    error, adapters_effect = (
        (logprobs - eager_logits(reference, prompt, ids).log_softmax(1)).square().mean().sqrt()
        for reference in (model, without)
    )
    assert error < adapters_effect / 10  # Activations are rounded to 8 bits.

    def code_bytes(engine):
        return sum(buffer.nbytes for buffer in engine.graphs["target"].buffers() if buffer.dtype == torch.int8)

    assert code_bytes(llm) == code_bytes(LLM(GGUF)) > 0


def test_a_quantised_base_with_float_products_gives_pefts_logits(tmp_path):
    base = checks.with_weights(safetensors_original(), open_model(DATA / "fp8").weights)
    model = adapted(base, tmp_path, target_modules=["q_proj", "o_proj"], use_dora=True)
    assert_matches_transformers(LLM(DATA / "fp8", adapter=tmp_path, dtype="float32"), model)


def test_speculation_is_exact_and_the_drafter_may_be_adapted(tuned):
    _, adapter, _ = tuned
    prompts, params = random_prompts(3), SamplingParams(max_tokens=12, logprobs=1)
    results = speculative(adapter, adapter, draft_options={"quantization": None}).generate(prompts, params)
    assert list(map(outcome, results)) == solo(LLM(adapter), prompts, params)
    assert all(result.metrics.accepted == result.metrics.drafted > 0 for result in results)


@pytest.mark.thorough
@pytest.mark.distributed
def test_two_ranks_load_the_adapter(tuned):
    _, adapter, _ = tuned
    prompts, params = random_prompts(2), SamplingParams(max_tokens=6, logprobs=1)
    with LLM(adapter, world_size=2) as shared:
        assert solo(shared, prompts, params) == solo(LLM(adapter), prompts, params)


@pytest.mark.parametrize(
    "fields",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1]]},
        {"alora_invocation_tokens": [1]},
        {"target_parameters": ["experts.down_proj"]},
        {"trainable_token_indices": [1]},
        {"lora_bias": True},
        {"an_option_of_next_year": True},
    ],
    ids=min,
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tuned, tmp_path, fields):
    edit_json(shutil.copytree(tuned[1], tmp_path / "adapter") / "adapter_config.json", **fields)
    with pytest.raises(UnsupportedModelError, match=f"has {min(fields)}="):
        LLM(tmp_path / "adapter")


KEY = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("edit", "fields", "message"),
    [
        (lambda tensors: tensors.pop(KEY), {}, "has lora_A for .* needs lora_A, lora_B"),
        (lambda tensors: tensors.update({KEY: torch.ones(3, 4)}), {}, r"has shape \[3, 4\]"),
        (lambda tensors: tensors.update({KEY.replace("0", "7"): torch.ones(1)}), {}, "has no model.layers.7"),
        (dict.clear, {}, "holds no tensors"),
        (lambda tensors: tensors[KEY].fill_(torch.nan), {}, "NaN or infinite values for model.layers.0"),
        (len, {"r": 8}, "misshapen"),
        (len, {"r": "4"}, "invalid r"),
        (len, {"use_dora": True}, "needs .* lora_magnitude_vector"),
        (len, {"modules_to_save": ["lm_head"]}, "lacks: lm_head.weight"),
        (len, {"alpha_pattern": {"(": 1}}, "invalid pattern"),
        (len, {"rank_pattern": {"(?i)q_proj": 4}}, "invalid pattern"),
        (lambda tensors: tensors.update({"model.embed_tokens.weight": torch.tensor(1.0)}), {}, r"has shape \[\]"),
    ],
)
def test_loading_an_adapter_is_strict(tuned, tmp_path, edit, fields, message):
    folder = shutil.copytree(tuned[1], tmp_path / "adapter")
    edit(tensors := load_file(folder / "adapter_model.safetensors"))
    save_file(tensors, folder / "adapter_model.safetensors")
    edit_json(folder / "adapter_config.json", **fields)
    with pytest.raises(CheckpointError, match=message):
        LLM(folder)


def test_an_adapter_without_its_base_or_with_another_adapter(tuned, tmp_path):
    base, adapter, _ = tuned
    edit_json(shutil.copytree(adapter, tmp_path / "moved") / "adapter_config.json", base_model_name_or_path="/gone")
    with pytest.raises(OSError, match=r"needs its base model.*adapter="):
        LLM(tmp_path / "moved")
    with pytest.raises(ValueError, match="only one can run"):
        LLM(adapter, adapter=tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="not a PEFT adapter"):
        LLM(base, adapter=base)


def test_a_model_in_memory_gives_the_bits_of_its_folder_and_is_left_alone(tmp_path):
    model = tiny_model(**TIED).to(torch.bfloat16).train()
    model.generation_config.eos_token_id = 5
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    before = copy.deepcopy(model.state_dict()), model.config._attn_implementation
    llm = LLM(model, tokenizer=tmp_path)
    params = [SamplingParams(max_tokens=8, logprobs=1), SamplingParams(logit_bias={5: 100})]
    assert solo(llm, ["hello"] * 2, params) == solo(LLM(tmp_path), ["hello"] * 2, params)
    assert (model.training, model.config._attn_implementation) == (True, before[1])
    assert all(torch.equal(tensor, before[0][name]) for name, tensor in model.state_dict().items())
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_what_was_changed_in_memory_counts(tuned):
    model = copy.deepcopy(tuned[2])
    model.get_base_model().model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_matches_transformers(LLM(model, dtype="float32"), model)


def test_a_model_in_memory_that_cannot_be_used():
    for model, options, message in (
        (torch.nn.Linear(1, 1), {}, "causal language model from transformers"),
        (tiny_model().model, {}, "causal language model from transformers"),
        (tiny_model().to("meta"), {}, "on the meta device"),
        (tiny_model(), {"revision": "main"}, "revision applies to a model that is loaded from files"),
        (tiny_model(), {"world_size": 2}, "give its folder"),
    ):
        with pytest.raises(ValueError, match=message):
            LLM(model, **options)
