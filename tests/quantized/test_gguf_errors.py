"""Damaged GGUF files, metadata that cannot be honoured, and the choice of a file by its type."""

import random
import shutil
import struct

import gguf
import numpy as np
import pytest

from autodeploy import LLM, CheckpointError, UnsupportedModelError
from autodeploy.factories import hub
from autodeploy.factories.gguf.checkpoint import GgufCheckpoint
from autodeploy.factories.models import open_model
from tests.models import save_tokenizer
from tests.quantized.edits import rewritten
from tests.quantized.originals import DATA, gguf_original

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
    file = rewritten(tmp_path, {"llama.something_new": 1, "tokenizer.ggml.pre": "new"})
    gguf_original("llama3").config.save_pretrained(tmp_path / "original")
    save_tokenizer(tmp_path / "original")
    target = open_model(file, hf_config_path=tmp_path / "original")
    assert len(target.load_tokenizer()) == 256
    assert target.eager_logits([[1, 2, 3]]).allclose(open_model(FILE).eager_logits([[1, 2, 3]]), atol=1e-5)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.0.attn_q.scale": (np.ones(1, np.float32), None)}, "unexpected tensors: blk.0.attn_q.scale"),
        ({"blk.1.ffn_up.weight": None}, "missing tensors: model.layers.1.mlp.up_proj.weight"),
        ({"output_norm.weight": (np.ones(7, np.float32), None)}, r"output_norm.weight has shape \[7\]"),
        ({"blk.0.attn_q.weight": (np.ones((7, 32), np.float32), None)}, "blk.0.attn_q.weight cannot make"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tensors, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        LLM(rewritten(tmp_path, tensors=tensors))


REPOSITORY = [
    *(f"m-{kind}.gguf" for kind in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "BF16", "f16", "Q4_0_4_4", "Q4_0")),
    *("mmproj-F16.gguf", "README.md", "a-Q2_K.gguf", "b-Q2_K.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
]


@pytest.fixture
def fetched(monkeypatch, tmp_path):
    """The patterns that are asked of a Hub which has `REPOSITORY`."""
    patterns = []
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: REPOSITORY)
    monkeypatch.setattr(
        hub, "snapshot_download", lambda _, **asked: patterns.extend(asked["allow_patterns"]) or tmp_path
    )
    return patterns


def resolve(name):
    return hub.resolve(name, revision=None, weights=True, code=False)


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("Q4_0", ["m-Q4_0.gguf"]),
        ("a-Q2_K.gguf", ["a-Q2_K.gguf"]),
        ("Q8_0", REPOSITORY[-2:]),
    ],
)
def test_only_the_named_type_is_fetched(tag, files, fetched, tmp_path):
    assert resolve(f"org/repo:{tag}") == tmp_path / files[0]
    assert fetched == files


@pytest.mark.parametrize(("tag", "message"), [("Q4_K", "no GGUF file .* m-Q4_K_M.gguf"), ("Q2_K", "2 GGUF files")])
def test_a_type_that_names_no_one_file_lists_the_choices(tag, message, fetched):
    with pytest.raises(FileNotFoundError, match=message):
        resolve(f"org/repo:{tag}")
    assert not fetched


def test_a_file_that_was_fetched_is_found_without_the_network(monkeypatch, tmp_path):
    def unreachable(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(hub, "list_repo_files", unreachable)
    repository, commit = tmp_path / "models--org--repo", "0" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    file = shutil.copy(FILE, repository / "snapshots" / commit / "m-Q8_0.gguf")
    options = {"revision": None, "weights": True, "code": False, "cache_dir": tmp_path}
    assert hub.resolve("org/repo:Q8_0", **options) == file
    with pytest.raises(OSError, match=r"'org/other'.*no network"):
        hub.resolve("org/other:Q8_0", **options)


def test_a_file_is_known_by_its_start_whatever_its_name(tmp_path):
    assert open_model(shutil.copy(FILE, tmp_path / "sha256-0123")).vocab_size == 384
    with pytest.raises(FileNotFoundError, match="org/repo:Q4_K_M"):
        LLM("absent.gguf")
