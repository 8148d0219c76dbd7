"""Damaged GGUF files, files that change, and metadata that cannot be honoured."""

import random
import shutil
import struct

import gguf
import numpy as np
import pytest

from autodeploy import LLM, CheckpointError, SamplingParams, UnsupportedModelError
from autodeploy.factories.checkpoint.gguf.checkpoint import GgufCheckpoint
from autodeploy.factories.checkpoint.gguf.header import read_header
from autodeploy.factories.target.models import open_model
from tests.factories.checkpoint.gguf.edits import rewritten
from tests.factories.checkpoint.quantized.originals import DATA, gguf_original
from tests.models import outcome, save_tokenizer

FILE = DATA / "gguf" / "llama3.gguf"
SPLIT = sorted(FILE.parent.glob("every-type-*.gguf"))
READER = gguf.GGUFReader(FILE)
TENSOR = READER.tensors[3]
OFFSET_AT = TENSOR.field.offset + sum(part.nbytes for part in TENSOR.field.parts[:-1])
TOKEN_COUNT_AT = FILE.read_bytes().index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8


def patched(folder, place, layout, number):
    data = bytearray(FILE.read_bytes())
    struct.pack_into(layout, data, place, number)
    (folder / "model.gguf").write_bytes(data)
    return folder / "model.gguf"


def test_a_truncated_file_is_refused_wherever_it_ends(tmp_path):
    data = FILE.read_bytes()
    for length in [*range(4, 200, 7), *range(200, READER.data_offset + 99, 211), len(data) - 33]:
        (tmp_path / "model.gguf").write_bytes(data[:length])
        with pytest.raises(CheckpointError, match=r"model\.gguf is truncated or damaged"):
            LLM(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("place", "layout", "number", "message"),
    [
        (0, "<I", 0, "does not start as a GGUF file does"),
        (4, "<I", 1, "version 1"),
        (4, ">I", 3, "big-endian"),
        (8, "<Q", 2**62, "truncated or damaged"),
        (16, "<Q", 2**62, "truncated or damaged"),
        (24, "<Q", 2**64 - 1, "runs past its end"),
        (TOKEN_COUNT_AT, "<Q", 2**60, "an array in its header has"),
        (TOKEN_COUNT_AT + 8, "<Q", 2**63, "runs past its end"),
        (OFFSET_AT, "<Q", FILE.stat().st_size, f"{TENSOR.name} ends at byte"),
        (OFFSET_AT, "<Q", 2**64 - 32, f"{TENSOR.name} ends at byte"),
        (OFFSET_AT - 4, "<I", 99, f"{TENSOR.name} .* has the type number 99"),
        (OFFSET_AT - 4, "<I", 15, "has the type Q8_K"),
        (OFFSET_AT - 12, "<Q", 2**63, f"{TENSOR.name} ends at byte"),
        (OFFSET_AT - 12, "<Q", 0, "cannot have the sizes"),
    ],
)
def test_a_damaged_header_is_refused(place, layout, number, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        LLM(patched(tmp_path, place, layout, number))


def test_no_damage_to_the_header_reads_outside_the_file(tmp_path):
    rng = random.Random(0)
    refused = 0
    for _ in range(300):
        place = rng.choice([rng.randrange(1000), rng.randrange(READER.tensors[0].field.offset, READER.data_offset)])
        try:
            checkpoint = GgufCheckpoint(patched(tmp_path, place, "B", rng.randrange(256)))
        except CheckpointError:
            refused += 1
            continue
        assert all((checkpoint.read(key) + 0).shape == entry.shape for key, entry in checkpoint.entries.items())
    assert 30 < refused < 300


def test_a_missing_or_misplaced_part_is_named(tmp_path):
    first, second = (shutil.copy(file, tmp_path) for file in SPLIT)
    shutil.move(second, tmp_path / "renamed.gguf")
    with pytest.raises(FileNotFoundError, match=r"every-type-00002-of-00002\.gguf is missing"):
        LLM(first)
    with pytest.raises(CheckpointError, match="keep their names"):
        LLM(tmp_path / "renamed.gguf")
    shutil.copy(FILE, second)
    with pytest.raises(CheckpointError, match="is not part 2 of 2"):
        LLM(first)


def test_parts_that_lack_a_tensor_are_refused(tmp_path):
    for file in SPLIT:
        data = bytearray(file.read_bytes())
        data[data.index(b"split.tensors.count") + len("split.tensors.count") + 4] += 1
        (tmp_path / file.name).write_bytes(data)
    with pytest.raises(CheckpointError, match=r"hold 39 tensors, but split\.tensors\.count is 40"):
        LLM(tmp_path / SPLIT[0].name)


def replace_with_other_weights(file):
    """By a rename, with the same size and time of writing."""
    other = file.with_name("next")
    other.write_bytes(file.read_bytes()[:-64] + bytes(64))
    shutil.copystat(file, other)
    other.replace(file)


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.filterwarnings("ignore:.*no kernels of their own")
def test_no_tensor_is_read_from_a_part_that_was_replaced(part, tmp_path):
    files = [tmp_path / file.name for file in SPLIT]
    for source, file in zip(SPLIT, files, strict=True):
        shutil.copy(source, file)
    target = open_model(files[0])
    tensors = {key: target.checkpoint.read(key) for key in target.checkpoint.entries}
    replace_with_other_weights(files[part])
    refusal = f"{files[part].name} was changed after the model was opened"
    for key, entry in target.checkpoint.entries.items():
        if entry.file == files[part]:
            with pytest.raises(CheckpointError, match=refusal):
                tensors[key].dequantize() if entry.quantized_as else target.checkpoint.read(key)
    with pytest.raises(CheckpointError, match=refusal):
        target.opened.check()


def test_a_file_that_is_replaced_after_its_header_was_read_is_refused(monkeypatch, tmp_path):
    def read_then_replace(file):
        header = read_header(file)
        replace_with_other_weights(file)
        return header

    monkeypatch.setattr("autodeploy.factories.checkpoint.gguf.checkpoint.read_header", read_then_replace)
    with pytest.raises(CheckpointError, match="was changed after the model was opened"):
        LLM(shutil.copy(FILE, tmp_path))


def test_a_running_engine_does_not_read_its_file(tmp_path):
    file = tmp_path / "model.gguf"
    shutil.copy(FILE.with_name("qwen35.gguf"), file)
    chat, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=6, logprobs=2, temperature=0)
    with LLM(file, speculative_config={"method": "mtp", "max_draft_len": 2}) as llm:
        before = outcome(llm.chat(chat, params)[0])
        with file.open("r+b") as opened:  # In place, so that a mapping would see it.
            opened.write(bytes(file.stat().st_size))
        llm.reset_prefix_cache()
        assert outcome(llm.chat(chat, params)[0]) == before


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"llama.attention.sliding_window": 8}, "leave out attention.sliding_window=8.*hf_config_path="),
        ({"llama.attention.causal": False}, "attention.causal=False"),
        ({"llama.rope.scaling.type": "yarn"}, "RoPE scaling 'yarn'"),
        ({"llama.rope.dimension_count": 8}, "turns 8 of a head's 16"),
        ({"llama.attention.head_count_kv": [2, 1]}, "head_count_kv is"),
        ({"llama.block_count": 2**30}, "block_count is"),
        ({"llama.context_length": None}, "no context_length"),
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7'"),
        ({"general.rotated": True}, "left out: general.rotated=True"),
        ({"general.sampling.order": "new"}, "left out: general.sampling.order='new'"),
        ({"acme.rotation": "random"}, "left out: acme.rotation='random'"),
        ({"tokenizer.ggml.remove_extra_whitespaces": True}, "leave out tokenizer.ggml.remove_extra_whitespaces=True"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "prepend_scheme is 'first'"),
        ({"general.type": "adapter"}, "not a model"),
        ({"tokenizer.ggml.pre": "new"}, "pre-tokenizer 'new'.*tokenizer= or hf_config_path="),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer None"),
        ({"tokenizer.ggml.model": "bert"}, "kind is 'bert'"),
        ({"tokenizer.ggml.bos_token_id": 9999}, "tokenizer in .* cannot be used"),
    ],
)
def test_metadata_that_cannot_be_honoured_is_named(metadata, message, tmp_path):
    with pytest.raises(UnsupportedModelError, match=message):
        LLM(rewritten(tmp_path, metadata))


def test_the_original_model_supplies_what_the_file_cannot(tmp_path):
    file = rewritten(tmp_path, {"llama.use_parallel_residual": True, "tokenizer.ggml.pre": "new"})
    gguf_original("llama3").config.save_pretrained(tmp_path / "original")
    save_tokenizer(tmp_path / "original")
    target = open_model(file, hf_config_path=tmp_path / "original")
    assert len(target.load_tokenizer()) == 256
    assert target.eager_logits([[1, 2, 3]]).allclose(open_model(FILE).eager_logits([[1, 2, 3]]), atol=1e-5)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.0.attn_q.shift": (np.ones(1, np.float32), None)}, "unexpected tensors: blk.0.attn_q.shift"),
        ({"blk.0.attn_x.scale": (np.ones(1, np.float32), None)}, "unexpected tensors: blk.0.attn_x.scale"),
        ({"output_norm.scale": (np.ones(1, np.float32), None)}, "unexpected tensors: output_norm.scale"),
        ({"blk.0.attn_q.scale": (np.ones(2, np.float32), None)}, r"attn_q.scale .* of shape \[2\], not one"),
        ({"blk.1.ffn_up.weight": None}, "missing tensors: model.layers.1.mlp.up_proj.weight"),
        ({"output_norm.weight": (np.ones(7, np.float32), None)}, r"output_norm.weight has shape \[7\]"),
        ({"blk.0.attn_q.weight": (np.ones((7, 32), np.float32), None)}, "blk.0.attn_q.weight cannot make"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tensors, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        LLM(rewritten(tmp_path, tensors=tensors))


def test_a_file_is_known_by_its_start_whatever_its_name(tmp_path):
    assert open_model(shutil.copy(FILE, tmp_path / "sha256-0123")).vocab_size == 384
    with pytest.raises(FileNotFoundError, match="org/repo:Q4_K_M"):
        LLM("absent.gguf")
