"""GGUF files that llama.cpp's own tools wrote."""

import json

import gguf
import pytest
import torch

from autodeploy import LLM, AutodeployWarning, SamplingParams, UnsupportedModelError
from autodeploy.factories.checkpoint.gguf.blocks import BLOCK_TYPES
from autodeploy.factories.checkpoint.gguf.checkpoint import GgufCheckpoint
from autodeploy.factories.target.models import open_model
from autodeploy.kernels.quantized_tensor import QuantizedTensor
from tests.factories.checkpoint.quantized import checks
from tests.factories.checkpoint.quantized.originals import DATA, GGUF_MODELS, NEED_A_CONFIG, gguf_original, wide_llama
from tests.models import outcome, random_prompts
from tests.tiers import usually_without

FOLDER = DATA / "gguf"
SPLIT = sorted(FOLDER.glob("every-type-*.gguf"))
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def options_for(name, folder):
    if name not in NEED_A_CONFIG:
        return {}
    gguf_original(name).config.save_pretrained(folder)
    return {"hf_config_path": folder}


def test_every_type_decodes_to_exactly_the_librarys_values():
    checkpoint = GgufCheckpoint(SPLIT[-1])
    tensors = [tensor for file in SPLIT for tensor in gguf.GGUFReader(file).tensors]
    assert {tensor.tensor_type.name for tensor in tensors} >= BLOCK_TYPES.keys() - {"NVFP4"}
    for tensor in tensors:
        expected = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert torch.equal(checkpoint.read(tensor.name), expected), tensor.tensor_type.name


def test_nvfp4_decodes_to_exactly_the_librarys_values():
    """No tool quantises to it, so the blocks are random."""
    blocks = torch.randint(256, (8, 4, 36), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    blocks[..., :4] = torch.arange(128).view(8, 4, 4)
    expected = gguf.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType.NVFP4)
    assert torch.equal(BLOCK_TYPES["NVFP4"].read(blocks).dequantize(), torch.tensor(expected))


def test_a_split_file_of_every_type_runs_on_its_codes():
    with pytest.warns(AutodeployWarning, match=r"IQ1_M, .*Q2_K.* take 0\.\d MB of memory instead of 0\.\d MB"):
        model = checks.with_weights(wide_llama(), open_model(SPLIT[0]).weights)
        llm = checks.drafting_for_itself(SPLIT[0])
    assert set(checks.formats_in(llm)) == {str(BLOCK_TYPES[name].format) for name in BLOCK_TYPES.keys() - {"NVFP4"}}
    # Four layers of four GEMMs and the output layer, and more where a layer's types differ.
    assert len(checks.formats_in(llm)) == 17 + 5
    checks.assert_close_to_transformers(llm, model)
    checks.assert_speculation_is_exact(llm)


@pytest.mark.parametrize("name", GGUF_MODELS)
def test_the_original_config_agrees_with_its_file(name, tmp_path):
    gguf_original(name).config.save_pretrained(tmp_path)
    assert not open_model(FOLDER / f"{name}.gguf", hf_config_path=tmp_path).weights.report().ignored


@pytest.mark.parametrize("name", GGUF_MODELS)
def test_a_file_gives_the_original_models_weights_config_and_tokenizer(name, tmp_path):
    target = open_model(FOLDER / f"{name}.gguf", **options_for(name, tmp_path))
    model = gguf_original(name)
    for key, parameter in model.named_parameters():
        weight = target.weights.read(key)
        if isinstance(weight, QuantizedTensor):
            rows = parameter.movedim(weight.input_dim, -1)
            rows.copy_(torch.tensor(gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), Q8_0), Q8_0)))
        assert torch.equal(weight, parameter), key
    prompts = random_prompts(2, 100, 100)  # Past every window, and the length at which RoPE changes.
    torch.testing.assert_close(target.eager_logits(prompts), model(torch.tensor(prompts)).logits, atol=1e-4, rtol=0)

    tokenizer = target.load_tokenizer()
    for text, ids in json.loads((FOLDER / "token_ids.json").read_text())[name].items():
        assert tokenizer.encode(text) == ids
        assert "<s>" in text or tokenizer.decode(ids, skip_special_tokens=True) == text
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "[user]Hi>"
    assert target.stop_ids(tokenizer) == ({0, 2, 3} if GGUF_MODELS[name][1] else {2})


@pytest.mark.parametrize("name", usually_without(set(GGUF_MODELS) - {"llama3", "gpt-oss"}, list(GGUF_MODELS)))
def test_a_lone_file_runs_as_target_and_as_drafter(name, tmp_path, caplog):
    file, options = FOLDER / f"{name}.gguf", options_for(name, tmp_path)
    model = checks.with_weights(gguf_original(name), open_model(file, **options).weights)
    with LLM(file, speculative_config={"model": file, "max_draft_len": 3, **options}, **options) as llm:
        checks.assert_close_to_transformers(llm, model)
        checks.assert_speculation_is_exact(llm)
        assert llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=4))[0].outputs[0].token_ids
    assert "not used row by row" not in caplog.text


@pytest.mark.thorough
@pytest.mark.distributed
@pytest.mark.filterwarnings("ignore:.*no kernels of their own")
def test_two_ranks_give_the_bits_of_one():
    prompts, params = random_prompts(2), SamplingParams(max_tokens=8, logprobs=3, ignore_eos=True)
    with LLM(SPLIT[0]) as alone, LLM(SPLIT[0], world_size=2) as shared:
        assert [*map(outcome, shared.generate(prompts, params))] == [*map(outcome, alone.generate(prompts, params))]


def test_the_original_config_of_a_vision_model_serves_for_its_text(tmp_path):
    text_config = gguf_original("gemma3").config.to_dict() | {"vocab_size": 448}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text_config}))
    given, lone = (open_model(FOLDER / "gemma3.gguf", hf_config_path=path) for path in (tmp_path, None))
    assert torch.equal(given.eager_logits([[5] * 20]), lone.eager_logits([[5] * 20]))


def test_an_architecture_that_needs_its_config_says_so():
    with pytest.raises(UnsupportedModelError, match="hf_config_path="):
        LLM(FOLDER / "gemma2.gguf")


def test_quantization_is_refused_where_it_would_do_nothing():
    with pytest.raises(ValueError, match="already quantised"):
        LLM(FOLDER / "llama3.gguf", quantization="int8")


def test_a_drafter_with_another_vocabulary_is_refused():
    with pytest.raises(ValueError, match="another tokenizer"):
        LLM(FOLDER / "llama3.gguf", speculative_config={"model": FOLDER / "mistral.gguf"})
