"""An engine is made from one version of its files, and needs none of them once it runs."""

import json
import os
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from autodeploy import LLM, CheckpointError, SamplingParams
from autodeploy.compiler import build
from autodeploy.compiler.same_checkpoint import check_same_checkpoint
from autodeploy.factories.checkpoint.reader import Checkpoint
from autodeploy.factories.checkpoint.weight_files import main_file, weight_files
from autodeploy.factories.drafters.heads.standalone import EagleDrafterFactory
from autodeploy.factories.target.models import open_model
from tests.adapters import adapted
from tests.factories.checkpoint.layouts import LAYOUTS, edit_json
from tests.factories.drafters.methods.mtp.made import save_with_head
from tests.llava import conversation, picture, save_llava
from tests.models import (
    assert_matches_transformers,
    outcome,
    save_edited,
    save_noisy_copy,
    save_tiny,
    solo,
    speculative,
    tiny_model,
)

PARAMS = SamplingParams(max_tokens=6, logprobs=1)
WHOLE, INDEX, SIDE = "model.safetensors", "model.safetensors.index.json", "model_extra_tensors.safetensors"


def rewrite(file):
    """In place, with other last bytes. Its size and its time of writing stay."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(-1, os.SEEK_END)
        stream.write(b"\t")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(file):
    shutil.copy2(file, copy := file.with_name("next"))
    rewrite(copy)
    copy.replace(file)


def truncate(file):
    file.write_bytes(b"")


def remove(file):
    file.unlink()


def create(file):
    file.write_text("{}")


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def before_reading(monkeypatch):
    """Takes what another process does, just before the first tensor is read."""

    def arrange(change, file):
        real = Checkpoint._read_from

        def read(*arguments):
            monkeypatch.setattr(Checkpoint, "_read_from", real)
            change(file)
            return real(*arguments)

        monkeypatch.setattr(Checkpoint, "_read_from", read)

    return arrange


def refused_for(file):
    return pytest.raises(CheckpointError, match=f"{file} was (changed|removed|added) after the model was opened")


@pytest.mark.parametrize(
    ("layout", "pattern", "change"),
    [
        *(("whole", WHOLE, change) for change in (rename_over, rewrite, truncate, remove)),
        ("sharded", "model-00002-*", rename_over),
        ("sharded", INDEX, rewrite),
        ("pickled", "pytorch_model.bin", rewrite),
        ("whole", "config.json", truncate),
        ("whole", "generation_config.json", remove),
        ("whole", "tokenizer.json", rename_over),
        ("whole", "chat_template.jinja", rewrite),
        ("whole", "preprocessor_config.json", create),
    ],
)
def test_a_file_that_changes_during_a_load_is_named(folder, before_reading, layout, pattern, change):
    LAYOUTS[layout](folder, tiny_model(num_hidden_layers=4))
    before_reading(change, file := next(folder.glob(pattern), folder / pattern))
    with refused_for(file):
        LLM(folder)


def test_other_files_may_change(folder, plain, before_reading):
    (folder / "trainer_state.json").write_text("[]")
    before_reading(create, folder / "trainer_state.json")
    assert solo(LLM(folder), ["hello"], PARAMS) == solo(plain, ["hello"], PARAMS)


def test_a_write_after_the_last_tensor_was_mapped_is_seen(folder, monkeypatch):
    real = build.Graphs
    monkeypatch.setattr(build, "Graphs", lambda *arguments: (real(*arguments), rewrite(folder / WHOLE))[0])
    with refused_for(folder / WHOLE):
        LLM(folder)


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
def test_an_adapter_that_changes(tiny, tmp_path, before_reading, name):
    adapted(tiny_model(num_hidden_layers=4), tmp_path)
    before_reading(rename_over, tmp_path / name)
    with refused_for(tmp_path / name):
        LLM(tiny, adapter=tmp_path)


def test_a_drafter_or_a_tokenizer_that_changes(tiny, folder, before_reading):
    before_reading(rename_over, folder / WHOLE)
    with refused_for(folder / WHOLE):
        speculative(tiny, folder)
    before_reading(rename_over, folder / "tokenizer.json")
    with refused_for(folder / "tokenizer.json"):
        LLM(tiny, tokenizer=folder)


def test_a_head_that_changes_outside_an_engine(narrow, heads, tmp_path):
    factory = EagleDrafterFactory(shutil.copytree(heads["eagle3"], tmp_path / "head"), target=narrow)
    head = factory.build_model("meta")
    rename_over(file := factory.checkpoint.files[0])
    with refused_for(file):
        factory.load_or_random_init(head, "cpu")


def test_a_refused_load_leaves_nothing_in_the_compile_cache(folder, tmp_path, monkeypatch, before_reading):
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    before_reading(rewrite, folder / "config.json")
    with refused_for(folder / "config.json"):
        LLM(folder)
    assert not (tmp_path / "cache").exists()


def test_a_model_that_was_opened_earlier_stores_nothing_under_its_new_files(folder, tmp_path, monkeypatch):
    target = open_model(folder)
    assert target.checkpoint
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    rename_over(folder / WHOLE)
    with refused_for(folder / WHOLE):
        target.structure_key()
    assert not (tmp_path / "cache").exists()


def test_the_compile_cache_tells_files_of_one_size_and_time_apart(tmp_path):
    def tie(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    untied = save_tiny(tmp_path / "untied")
    tied = save_edited(untied, tmp_path / "tied", tie)
    edit_json(tied / "config.json", tie_word_embeddings=True)
    LLM(tied, dtype="float32")
    before = (tied / WHOLE).stat()
    shutil.copyfile(untied / WHOLE, tied / WHOLE)
    os.utime(tied / WHOLE, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (tied / WHOLE).stat().st_size == before.st_size
    assert_matches_transformers(LLM(tied, dtype="float32"), tiny_model())


def test_a_running_engine_needs_none_of_its_files(tmp_path):
    save_llava(target := tmp_path / "target", num_hidden_layers=2)
    draft = save_noisy_copy(target, tmp_path / "draft")
    torch.save(load_file(draft / WHOLE), draft / "pytorch_model.bin")
    remove(draft / WHOLE)
    chat = conversation(picture(0), "What is it?")
    params = SamplingParams(max_tokens=6, logprobs=1, regex="[a-z]+")
    expected = outcome(LLM(target).chat(chat, params)[0])
    llm = speculative(target, draft)
    process = psutil.Process()
    assert not [file.path for file in (*process.open_files(), *process.memory_maps()) if str(tmp_path) in file.path]
    for file in tmp_path.glob("*/*"):
        truncate(file)
    assert outcome(llm.chat(chat, params)[0]) == expected


@pytest.mark.distributed
@pytest.mark.thorough
def test_a_file_that_changes_before_another_rank_opens_it(folder, monkeypatch):
    real = build.spawn_ranks
    monkeypatch.setattr(build, "spawn_ranks", lambda *orders: (rename_over(folder / WHOLE), real(*orders))[1])
    with refused_for(folder / WHOLE):
        LLM(folder, world_size=2)


def test_ranks_with_different_copies_are_refused(tiny, tiny_draft, folder):
    def meet(*folders):
        told = []
        for folder in folders:
            check_same_checkpoint(
                open_model(folder), SimpleNamespace(exchange=lambda value: told.append(value) or told)
            )

    meet(tiny, folder)
    with pytest.raises(CheckpointError, match=r"Ranks 0 and 2 have different checkpoints .* weight file 1 differs"):
        meet(tiny, folder, tiny_draft)
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    with pytest.raises(CheckpointError, match=r"config\.json differs"):
        meet(tiny, folder)


@pytest.fixture(scope="module")
def with_side_file(tmp_path_factory):
    """As AutoRound saves a model with an MTP head."""
    save_with_head(folder := tmp_path_factory.mktemp("side-file"))
    tensors = load_file(folder / WHOLE)
    places = {key: SIDE if key.startswith("mtp.") else WHOLE for key in tensors}
    for name in (WHOLE, SIDE):
        save_file({key: tensors[key].clone() for key in tensors if places[key] == name}, folder / f"{name}.new")
        (folder / f"{name}.new").replace(folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def test_a_head_in_a_shard_beside_the_whole_file_drafts(with_side_file):
    llm = LLM(with_side_file, speculative_config={"method": "mtp", "max_draft_len": 2, "suffix_drafts": False})
    assert llm.generate([5, 6, 7], PARAMS)[0].metrics.drafted > 0


def test_that_shard_is_fetched(with_side_file, tmp_path):
    shutil.copy(with_side_file / INDEX, tmp_path)
    main_file(tmp_path, lambda name: shutil.copy(with_side_file / name, tmp_path))
    assert weight_files(tmp_path) == [tmp_path / WHOLE, tmp_path / SIDE]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (INDEX, lambda file: file.write_text(file.read_text().replace(WHOLE, SIDE))),
        (INDEX, truncate),
        (SIDE, remove),
        (WHOLE, lambda file: save_file({"other": torch.ones(1)}, file)),
    ],
    ids=["of_an_earlier_sharded_save", "damaged", "without_its_shard", "of_another_model"],
)
def test_a_stale_index_is_ignored(with_side_file, tmp_path, name, change):
    shutil.copytree(with_side_file, tmp_path, dirs_exist_ok=True)
    change(tmp_path / name)
    assert weight_files(tmp_path) == [tmp_path / WHOLE]
