"""Adapters that requests bring: against PEFT, against solo runs, and against engines that have no room for any."""

import copy
import functools
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from autodeploy import LLM, CheckpointError, LoRARequest, SamplingParams, UnsupportedModelError
from autodeploy.base.errors import InsufficientMemoryError
from autodeploy.factories.target.models import open_model
from autodeploy.kernels import ops
from autodeploy.transforms.adapters import allocate
from autodeploy.transforms.adapters.tables import Site
from autodeploy.transforms.ir.graph import calls, named_arguments
from tests.adapters import adapted, inner_layers, save_adapter
from tests.end_to_end.architectures.tiny import tiny_of
from tests.factories.checkpoint.layouts import edit_json
from tests.factories.checkpoint.quantized import checks
from tests.factories.checkpoint.quantized.originals import DATA, gguf_original, safetensors_original
from tests.llava import conversation, picture, save_llava
from tests.models import eager_logits, outcome, random_prompts, save_edited, speculative, tiny_model
from tests.paths import TEST_DATA
from tests.tiers import thorough, usually_without

[PROMPT] = random_prompts(1, 21, 21)
WHOLE = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=-1, detokenize=False)
PATTERNS = {"rank_pattern": {"q_proj": 2, "up_proj": 7}, "alpha_pattern": {r"layers\.1\..*down_proj": 3}}
KINDS = {
    "plain": {"r": 8},
    "few_layers": {"r": 1, "target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    "rslora_patterns": {"use_rslora": True, **PATTERNS},
    "tied_vocabulary": {"target_modules": ["embed_tokens", "lm_head", "k_proj"]},
    "dora": {"use_dora": True, "target_modules": ["embed_tokens", "lm_head", "k_proj", "gate_proj", "down_proj"]},
}


def request(folder):
    return LoRARequest(folder.name, 1, folder)


def run(llm, folder=None, prompt=PROMPT, params=WHOLE):
    return llm.generate(prompt, params, lora_request=folder and request(folder))[0]


def error_of(result, model):
    """The largest, over all logprobs."""
    out = result.outputs[0]
    logprobs = torch.tensor([[row[token].logprob for token in range(len(row))] for row in out.logprobs])
    return float((logprobs - eager_logits(model, result.prompt_token_ids, out.token_ids).log_softmax(1)).abs().max())


def every_layer(model):
    vocabulary = model.get_input_embeddings(), model.get_output_embeddings()
    inner = [path for path in inner_layers(model) if not path.endswith("router")]
    return inner + [path for path, layer in model.named_modules() if layer in vocabulary]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A base with biases and tied embeddings, and PEFT's model for each kind of adapter."""
    folder = tmp_path_factory.mktemp("adapters")
    base = tiny_model(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    base.save_pretrained(folder / "base")
    kinds = enumerate(KINDS.items())
    return folder, base, {kind: save_adapter(base, folder / kind, seed=n, **options) for n, (kind, options) in kinds}


@pytest.fixture(scope="module")
def llm(saved):
    return LLM(saved[0] / "base", dtype="float32", enable_lora=True, max_loras=3, max_lora_rank=8)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_pefts_logits(saved, llm, kind):
    folder, base, models = saved
    result = run(llm, folder / kind)
    assert error_of(result, models[kind]) < 1e-4
    assert error_of(result, base) > 0.05


def test_a_mixed_batch_equals_its_solo_runs_whatever_the_room_and_the_drafts(saved, llm):
    folder = saved[0]
    folders = [None, *(folder / kind for kind in KINDS)] * 2
    prompts = random_prompts(len(folders))
    params = SamplingParams(max_tokens=8, temperature=0.7, seed=3, logprobs=2, prompt_logprobs=1)
    alone = [run(llm, *pair, params) for pair in zip(folders, prompts, strict=True)]
    room = {"enable_lora": True, "max_loras": 4, "max_lora_rank": 32, "max_num_tokens": 37}
    other = speculative(folder / "base", folder / "base", dtype="float32", **room)
    together = other.generate(prompts, params, lora_request=[path and request(path) for path in folders])
    assert list(map(outcome, together)) == list(map(outcome, alone))
    assert [result.prompt_logprobs for result in together] == [result.prompt_logprobs for result in alone]
    assert sum(result.metrics.accepted for result in together if result.lora_request) > 0


@pytest.mark.parametrize(
    "options", [thorough({"dtype": "bfloat16"}), {"quantization": "int4"}, thorough({"quantization": "fp8"})]
)
def test_the_base_and_the_single_adapter_keep_their_bits(saved, options):
    folder = saved[0]
    shared = LLM(folder / "base", enable_lora=True, **options)
    assert outcome(run(shared, folder / "dora")) == outcome(
        run(LLM(folder / "base", adapter=folder / "dora", **options))
    )
    without = LLM(folder / "base", **options)
    assert outcome(run(shared)) == outcome(run(without))
    assert not calls(without.graphs["step"], ops.add_lora, ops.row_slots)


def test_a_layer_has_one_call_for_each_of_the_bases_products(saved, llm):
    graph = llm.graphs["target"]
    assert len(calls(graph, ops.packed_linear)) == 4 * 2 + 1
    assert [named_arguments(node)["gated"] for node in calls(graph, ops.add_lora)].count(True) == 2
    assert len(calls(graph, ops.add_lora)) == len(calls(graph, ops.packed_linear, ops.packed_embedding))
    assert len(calls(LLM(saved[0] / "base", adapter=saved[0] / "few_layers").graphs["target"], ops.add_lora)) == 2


FAMILIES = "deepseek_v3", "gpt2", "qwen3_next", "qwen2_moe", "gemma3_text", "falcon", "phi", "nemotron_h", "zamba2"


@pytest.mark.parametrize("model_type", usually_without(FAMILIES[1:], FAMILIES))
def test_a_family_with_dora_on_every_layer(model_type, tmp_path):
    base = tiny_of(model_type, **{"num_hidden_layers": 2} if model_type in FAMILIES[:2] else {})
    base.save_pretrained(tmp_path / "base")
    model = save_adapter(base, tmp_path / "adapter", target_modules=every_layer(base), use_dora=True)
    shared, without = (LLM(tmp_path / "base", dtype="float32", enable_lora=flag) for flag in (True, False))
    assert error_of(run(shared, tmp_path / "adapter"), model) < 2e-4
    assert outcome(run(shared)) == outcome(run(without))


@pytest.mark.parametrize("name", [thorough("gguf"), thorough("fp8"), "gptq-act-order"])
def test_a_quantised_base(name, tmp_path):
    """The GGUF file permutes rows and mixes formats within a product, and the GPTQ checkpoint reorders inputs."""
    path = {"gguf": TEST_DATA / "quantized/gguf/llama3.gguf"}.get(name, DATA / name)
    original = gguf_original("llama3") if name == "gguf" else safetensors_original()
    base = checks.with_weights(original, open_model(path).weights)
    model = save_adapter(base, tmp_path, use_dora=True)
    shared = LLM(path, enable_lora=True, kv_cache_dtype="float32")
    result = run(shared, tmp_path)
    assert error_of(result, model) < error_of(result, base) / 10  # Activations are rounded to 8 bits.
    assert outcome(run(shared)) == outcome(run(LLM(path, kv_cache_dtype="float32")))


@pytest.mark.thorough
@pytest.mark.distributed
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "deepseek_v3", "qwen3_next"])
def test_two_ranks_give_the_bits_of_one(model_type, tmp_path):
    base = tiny_of(model_type)
    base.save_pretrained(tmp_path / "base")
    save_adapter(base, tmp_path / "dora", target_modules=every_layer(base), use_dora=True)
    save_adapter(base, tmp_path / "plain", rank=7)
    requests = [request(tmp_path / "dora"), None, request(tmp_path / "plain")]
    outcomes = []
    for size in (1, 2):
        with LLM(tmp_path / "base", enable_lora=True, max_loras=2, world_size=size) as engine:
            outcomes.append(list(map(outcome, engine.generate([PROMPT] * 3, WHOLE, lora_request=requests))))
    assert outcomes[0] == outcomes[1]


def test_doras_lengths_follow_an_update(saved, tmp_path):
    folder, base, _ = saved
    name = "model.layers.0.mlp.gate_proj.weight"
    changed = {name: base.get_parameter(name).detach() * 1.5}
    save_edited(folder / "base", tmp_path, lambda tensors: tensors.update(changed))
    updated, fresh = (LLM(path, enable_lora=True) for path in (folder / "base", tmp_path))
    before = outcome(run(updated, folder / "dora"))
    updated.update_weights(changed.items())
    assert before != outcome(run(updated, folder / "dora")) == outcome(run(fresh, folder / "dora"))


def test_an_adapter_may_bring_a_copy_of_any_embedding_that_the_base_has_had(saved, tmp_path):
    folder, base, models = saved
    engine = LLM(folder / "base", dtype="float32", enable_lora=True)
    _moved_row(base := copy.deepcopy(base))
    later = save_adapter(base, tmp_path, **KINDS["tied_vocabulary"], seed=9)
    with pytest.raises(UnsupportedModelError, match="replaces tensors of its base"):
        run(engine, tmp_path)
    engine.update_weights(base)
    assert error_of(run(engine, tmp_path), later) < 1e-4
    earlier = copy.deepcopy(models["tied_vocabulary"])
    earlier.get_input_embeddings().weight.data.copy_(base.get_input_embeddings().weight)
    assert error_of(run(engine, folder / "tied_vocabulary"), earlier) < 1e-4


def test_a_base_in_memory_may_change_afterwards(saved, llm):
    folder, base, _ = saved
    engine = LLM(model := copy.deepcopy(base), dtype="float32", enable_lora=True)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert outcome(run(engine, folder / "dora")) == outcome(run(llm, folder / "dora"))


def _resized(base):
    base.resize_token_embeddings(260, mean_resizing=False)


def _moved_row(base):
    base.get_input_embeddings().weight.data[7] += 1e-3


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (id, {"r": 9}, "rank 9 for .* max_lora_rank is 8"),
        (id, {"modules_to_save": ["norm"]}, r"modules_to_save=\['norm'\]"),
        (id, {"bias": "all"}, r"replaces tensors of its base.*\.bias"),
        (_resized, {"target_modules": ["embed_tokens"]}, "resizes the embeddings to 260"),
        (_moved_row, {"target_modules": ["embed_tokens"]}, "embed_tokens.base_layer.weight.*save_embedding_layers"),
    ],
)
def test_what_requests_cannot_share_is_refused_by_name(saved, llm, tmp_path, change, options, message):
    change(base := copy.deepcopy(saved[1]))
    adapted(base, tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        run(llm, tmp_path)
    assert error_of(run(llm, saved[0] / "plain"), saved[2]["plain"]) < 1e-4


def test_a_damaged_adapter_is_refused(saved, llm, tmp_path):
    file = shutil.copytree(saved[0] / "plain", tmp_path / "adapter") / "adapter_model.safetensors"
    tensors = load_file(file)
    tensors[max(tensors)][0, 0] = torch.inf
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match=r"NaN or infinite values for model\.layers\.1"):
        run(llm, file.parent)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=r"adapter_model\.safetensors"):
        run(llm, file.parent)


def test_the_digest_follows_the_arithmetic_alone(saved, llm, tmp_path):
    def digest(**fields):
        folder = shutil.copytree(saved[0] / "plain", tmp_path / str(len(list(tmp_path.iterdir()))))
        edit_json(folder / "adapter_config.json", **fields)
        return llm.engine_client.input_processor.adapters.get(request(folder)).digest

    assert digest() == digest(lora_dropout=0.5) != digest(lora_alpha=9)
    assert digest() == digest(unsloth_training_method="qlora", unsloth_load_in_4bit=True)
    assert digest() == digest(enable_lora=None, merge_weights=True)  # From PEFT's first releases.
    assert digest() == digest(corda_config={"corda_method": "kpm"})  # It stays when PEFT converts to a plain LoRA.


class _Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_layer_that_does_more_than_multiply_is_refused_and_an_idle_one_is_named(tmp_path, caplog):
    base = tiny_model(num_hidden_layers=1)
    base.model.layers[0].mlp.down_proj.__class__ = _Doubling
    base.model.spare = torch.nn.Linear(4, 4)
    engine = LLM(base, dtype="float32", enable_lora=True)
    save_adapter(base, tmp_path / "doubled", target_modules=["down_proj"])
    with pytest.raises(UnsupportedModelError, match="down_proj, which is no plain layer"):
        run(engine, tmp_path / "doubled")
    model = save_adapter(base, tmp_path / "idle", target_modules=["spare", "up_proj"])
    with caplog.at_level(logging.WARNING, "autodeploy"):
        assert error_of(run(engine, tmp_path / "idle"), model) < 1e-4
    assert "does not run, such as model.spare" in caplog.text


def test_the_compile_check_finds_a_fault_in_the_adapters_path(monkeypatch):
    shares = Site.shares
    monkeypatch.setattr(Site, "shares", lambda *args: [factor.flip(1) for factor in shares(*args)])
    with pytest.raises(UnsupportedModelError, match="would be wrong"):
        LLM(tiny_model(num_hidden_layers=1), enable_lora=True)


def test_options_that_cannot_be_met(saved, monkeypatch):
    folder = saved[0]
    with pytest.raises(ValueError, match="enable_lora needs a model without an adapter"):
        LLM(folder / "base", adapter=folder / "plain", enable_lora=True)
    monkeypatch.setattr(allocate, "free_bytes", lambda: 10**9)
    with pytest.raises(InsufficientMemoryError, match="Lower max_loras or max_lora_rank"):
        LLM(folder / "base", enable_lora=True, max_loras=256, max_lora_rank=512, transforms={"check": False})


@pytest.mark.thorough
def test_a_vision_tower_takes_only_the_engines_own_adapter(tmp_path):
    base = save_llava(tmp_path / "base", num_hidden_layers=1)
    model = save_adapter(base, tmp_path / "both", target_modules=["q_proj"])
    shared = LLM(tmp_path / "base", dtype="float32", enable_lora=True)
    with pytest.raises(UnsupportedModelError, match=r"adapts model\.vision_tower"):
        run(shared, tmp_path / "both")
    own = LLM(tmp_path / "base", dtype="float32", adapter=tmp_path / "both")
    assert error_of(run(own), model) < 1e-4
    for name, parameter in model.named_parameters():  # As training on text alone leaves it.
        if "vision_tower" in name and "lora_B" in name:
            parameter.data.zero_()
    model.save_pretrained(tmp_path / "text")
    assert outcome(run(shared, tmp_path / "text")) == outcome(run(own))


def test_an_adapter_on_the_embedding_leaves_an_images_tokens_alone(tmp_path):
    base = save_llava(tmp_path / "base", num_hidden_layers=1)
    model = save_adapter(base, tmp_path / "adapter", target_modules=["embed_tokens", "down_proj"], use_dora=True)
    chat = conversation("What is", picture(0), "this?")
    [own] = LLM(tmp_path / "base", dtype="float32", adapter=tmp_path / "adapter").chat(chat, WHOLE)
    pixels = transformers.AutoProcessor.from_pretrained(tmp_path / "base").image_processor(
        picture(0), return_tensors="pt"
    )
    assert error_of(own, functools.partial(model, **pixels)) < 1e-4
    shared = LLM(tmp_path / "base", dtype="float32", enable_lora=True)
    shared.chat(chat, WHOLE)  # The image's embeddings and the prefix are then cached for the base.
    assert outcome(shared.chat(chat, WHOLE, lora_request=request(tmp_path / "adapter"))[0]) == outcome(own)


def test_a_tensor_under_two_names_is_refused(saved, tmp_path):
    folder, _, _ = saved
    file = shutil.copytree(folder / "plain", tmp_path / "twice") / "adapter_model.safetensors"
    tensors = load_file(file)
    key = min(tensors)
    save_file(tensors | {key.removeprefix("base_model.model."): -tensors[key]}, file)
    with pytest.raises(CheckpointError, match="both with and without"):
        open_model(folder / "base", adapter=file.parent)
