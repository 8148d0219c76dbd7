import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from autodeploy import LLM, CheckpointError, SamplingParams, UnsupportedModelError
from autodeploy.factories.target.causal_lm import CausalLMFactory
from tests.models import assert_matches_transformers, edit_config, save_edited, save_tiny, tiny_model

KEY = "model.layers.1.mlp.up_proj.weight"


def as_bin(source, folder, **options):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    torch.save(load_file(source / "model.safetensors"), folder / "pytorch_model.bin", **options)
    return folder


def test_the_model_is_built_on_meta(tiny):
    model = CausalLMFactory(tiny).build_model()
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"meta"}


def test_sharded_safetensors(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_matches_transformers(LLM(tmp_path, dtype="float32"), model)
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=shards[1].name):
        LLM(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_bin(tiny, tmp_path, zipped):
    llm = LLM(as_bin(tiny, tmp_path, _use_new_zipfile_serialization=zipped), dtype="float32")
    assert_matches_transformers(llm, tiny_model(num_hidden_layers=4))


def test_sharded_bin_with_both_names_of_a_tied_weight(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(model.state_dict())}
    for file in set(files.values()):
        torch.save(
            {name: tensor for name, tensor in model.state_dict().items() if files[name] == file}, tmp_path / file
        )
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    llm = LLM(tmp_path, dtype="float32")
    assert_matches_transformers(llm, model)
    assert not [name for name, _ in llm.graphs["target"].named_buffers() if "lm_head" in name]


def test_a_tied_weight_stored_only_as_the_output_layer(tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    folder = save_edited(save_tiny(tmp_path / "a", tie_word_embeddings=True), tmp_path / "b", rename)
    assert_matches_transformers(LLM(folder, dtype="float32"), tiny_model(tie_word_embeddings=True))


def test_tensors_that_differ_are_not_tied_whatever_the_config_says(tmp_path):
    folder = edit_config(save_tiny(tmp_path), tie_word_embeddings=True)
    assert_matches_transformers(LLM(folder, dtype="float32"), tiny_model())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_keep_their_width_and_buffers_their_precision(tmp_path, dtype):
    llm = LLM(save_tiny(tmp_path, dtype=dtype), dtype="float32")
    assert {buffer.dtype for buffer in llm.graphs["target"].buffers() if buffer.ndim == 3} == {dtype}
    assert_matches_transformers(llm, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(KEY), f"missing tensors: {KEY}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "missing tensors: lm_head.weight"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unexpected tensors: extra"),
        (lambda tensors: tensors.update({KEY: torch.ones(64, 88)}), rf"{KEY} has shape \[64, 88\], not \[88, 64\]"),
        (lambda tensors: tensors.update({KEY: tensors[KEY].to(torch.int8)}), f"{KEY} is torch.int8"),
    ],
)
def test_loading_is_strict(tiny, tmp_path, edit, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(save_edited(tiny, tmp_path, edit))


@pytest.mark.parametrize("kept", [0, 0.001, 0.6])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_truncated_checkpoint(tiny, tmp_path, name, kept):
    file = (as_bin(tiny, tmp_path) if name.endswith("bin") else shutil.copytree(tiny, tmp_path / "copy")) / name
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    with pytest.raises(CheckpointError, match=f"{name} is truncated or damaged"):
        LLM(file.parent)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_pickled_code_is_not_run(tiny, tmp_path):
    torch.save({"x": Trap(str(tmp_path / "ran"))}, as_bin(tiny, tmp_path) / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="pickled objects"):
        LLM(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_remote_code_runs_only_when_trusted(tmp_path):
    folder = edit_config(
        save_tiny(tmp_path / "model"),
        model_type="own",
        auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    )
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    with pytest.raises(UnsupportedModelError, match="trust_remote_code=True"):
        LLM(folder)
    assert not (tmp_path / "ran").exists()
    assert_matches_transformers(LLM(folder, dtype="float32", trust_remote_code=True), tiny_model())


def test_missing_things_are_os_errors(tiny, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        LLM(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        LLM(tmp_path)
    shutil.copy(tiny / "config.json", tmp_path)
    with pytest.raises(FileNotFoundError, match="has no weights"):
        LLM(tmp_path)
    with pytest.raises(OSError, match="is a file"):
        LLM(tmp_path / "config.json")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="'nobody/no-such-model' is not a local folder"):
        LLM("nobody/no-such-model")


def test_a_damaged_or_quantised_config(tmp_path):
    with pytest.raises(UnsupportedModelError, match="number of GPTQ bits is None"):
        LLM(edit_config(save_tiny(tmp_path), quantization_config={"quant_method": "gptq"}))
    (tmp_path / "config.json").write_text('{"model_type": ')
    with pytest.raises(CheckpointError, match=r"config\.json is not valid JSON"):
        LLM(tmp_path)


def test_a_model_too_large_for_memory(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    edit_config(tmp_path, hidden_size=2**20, intermediate_size=2**22)
    with pytest.raises(ValueError, match=r"need [\d.]+ GB of memory, and [\d.]+ GB is free"):
        LLM(tmp_path, skip_loading_weights=True)


def test_skip_loading_weights_needs_only_a_config(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    [result] = LLM(tmp_path, skip_loading_weights=True).generate([1, 2], SamplingParams(max_tokens=5))
    assert len(result.outputs[0].token_ids) == 5
