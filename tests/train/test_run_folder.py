"""What a run keeps on disk, whatever happens to it. Run as a module, this is a run that is killed mid-write."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from autodeploy import CheckpointError
from autodeploy.train import run, train_head
from autodeploy.train.data import shards
from tests.models import save_noisy_copy
from tests.paths import ROOT, TEST_DATA
from tests.train.runs import SHORT, contents, weights

STATE = "training/state.safetensors"


def before_rename(patch, name, action, skip=0):
    """Calls `action` with the complete temporary file, when that is about to become a file whose path ends so."""
    real, seen = Path.replace, []

    def replace(source, destination):
        if Path(destination).match(name):
            seen.append(source)
            if len(seen) == skip + 1:
                action(source)
        return real(source, destination)

    patch.setattr(Path, "replace", replace)


def interrupt(_):
    raise KeyboardInterrupt


def interrupted(teacher, folder, name=STATE, skip=2, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_rename(patch, name, interrupt, skip)
        train_head(teacher, folder, **SHORT | options)


def die_mid_write(file):
    os.truncate(file, file.stat().st_size // 2)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_run_killed_mid_write_resumes(teacher, short_run, tmp_path, capsys):
    killed = subprocess.run([sys.executable, "-m", __name__, teacher, tmp_path], cwd=ROOT, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert (tmp_path / f"{STATE}.partial").exists()
    result = train_head(teacher, tmp_path, **SHORT)
    assert (weights(tmp_path), result.steps) == (weights(short_run.output), short_run.steps)
    assert capsys.readouterr().err.count("held-out") == 5
    assert not (tmp_path / "training").exists()


@pytest.mark.parametrize(("name", "skip"), [("shards/*", 2), ("head/config.json", 0), ("out/README.md", 0)])
def test_a_run_resumes_from_any_phase(teacher, short_run, tmp_path, monkeypatch, name, skip):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 100_000)
    interrupted(teacher, folder := tmp_path / "out", name, skip)
    assert not (folder / "config.json").exists()
    train_head(teacher, folder, **SHORT)
    assert weights(folder) == weights(short_run.output)


def test_a_full_disk_leaves_the_last_checkpoint_whole(teacher, short_run, tmp_path, monkeypatch):
    real, saved = run.write_atomic, []

    def write_atomic(path, payload):
        if path.match(STATE) and path.exists():
            saved.append(path.read_bytes())
            (tmp_path / f"{STATE}.partial").symlink_to("/dev/full")
        real(path, payload)

    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"state\.safetensors cannot be written") as failure,
    ):
        patch.setattr(run, "write_atomic", write_atomic)
        train_head(teacher, tmp_path, **SHORT)
    assert (failure.value.errno, saved) == (errno.ENOSPC, [(tmp_path / STATE).read_bytes()])
    train_head(teacher, tmp_path, **SHORT)
    assert weights(tmp_path) == weights(short_run.output)


def test_a_nearly_full_disk_ends_the_data_early(teacher, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage(tmp_path): usage._replace(free=10**6))  # noqa: B008
    assert train_head(teacher, tmp_path, **SHORT | {"epochs": 1}).data_tokens < 400
    assert "nearly full" in caplog.text


def test_a_head_is_replaced_only_on_request_and_only_by_a_whole_one(teacher, short_run, tmp_path):
    shutil.copytree(short_run.output, tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="set overwrite"):
        train_head(teacher, tmp_path, **SHORT)
    assert contents(tmp_path) == before
    interrupted(teacher, tmp_path, "head/README.md", 0, overwrite=True, seed=1)
    assert before.items() <= contents(tmp_path).items()
    with pytest.raises(FileExistsError, match="set overwrite"):
        train_head(teacher, tmp_path, seed=1, **SHORT)
    train_head(teacher, tmp_path, overwrite=True, seed=1, **SHORT)
    assert weights(tmp_path) != before["model.safetensors"]


def test_the_users_other_files_are_never_replaced(teacher, tmp_path):
    (tmp_path / "training/shards").mkdir(parents=True)
    for folder, message in ((teacher, "no EAGLE-3 head"), (tmp_path, "no training run")):
        with pytest.raises(FileExistsError, match=message):
            train_head(teacher, folder, overwrite=True, **SHORT)


def test_a_run_with_other_settings_is_not_resumed(teacher, tmp_path):
    interrupted(teacher, folder := tmp_path / "out")
    before, other = contents(folder), save_noisy_copy(teacher, tmp_path / "other")
    for model, options, name in ((other, {}, "model"), (teacher, {"seed": 3}, "seed")):
        with pytest.raises(FileExistsError, match=f"differs in {name}:"):
            train_head(model, folder, **SHORT | options)
    assert contents(folder) == before
    assert train_head(other, folder, overwrite=True, **SHORT | {"max_data_tokens": 500}).data_tokens < 600


def test_kept_data_is_trained_on_again(teacher, tmp_path):
    train_head(teacher, tmp_path, keep_data=True, **SHORT | {"epochs": 1})
    before = {file: file.stat().st_ino for file in tmp_path.glob("training/shards/*")}
    record = json.loads((file := tmp_path / "training/run.json").read_text())
    slow = record | dict.fromkeys(("data_seconds", "reused_seconds", "seconds"), 7200)
    file.write_text(json.dumps(slow | {"reused_seconds": 0}))
    with pytest.raises(ValueError, match="leaves no time for training"):
        train_head(teacher, tmp_path, keep_data=True, overwrite=True, **SHORT)
    file.write_text(json.dumps(slow))
    result = train_head(teacher, tmp_path, keep_data=True, overwrite=True, unroll=2, **SHORT)
    assert (record["reused_seconds"], len(result.acceptance), result.steps > 5) == (record["data_seconds"], 2, True)
    assert before == {file: file.stat().st_ino for file in tmp_path.glob("training/shards/*")}


def test_what_a_cut_off_clean_up_leaves_is_not_trained_on(teacher, short_run, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 100_000)

    def rmtree(folder, real=shutil.rmtree, **options):
        if Path(folder).name == "shards":
            interrupt(max(folder.iterdir()).unlink())
        real(folder, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", rmtree)
        train_head(teacher, tmp_path, **SHORT)
    assert weights(tmp_path) == weights(short_run.output)
    assert train_head(teacher, tmp_path, overwrite=True, **SHORT).data_tokens == short_run.data_tokens


def test_two_runs_cannot_share_a_folder(teacher, tmp_path, monkeypatch):
    def second_run(_):
        with pytest.raises(OSError, match="another run is training into"):
            train_head(teacher, tmp_path, **SHORT)
        raise KeyboardInterrupt

    before_rename(monkeypatch, STATE, second_run)
    with pytest.raises(KeyboardInterrupt):
        train_head(teacher, tmp_path, **SHORT)


def test_a_newer_or_damaged_run_is_refused_and_left_alone(teacher, tmp_path):
    interrupted(teacher, tmp_path)
    record, state = tmp_path / "training/run.json", tmp_path / STATE
    for file, damaged, message in (
        (record, json.dumps({"format": 2}).encode(), "has format 2, and this release reads 1"),
        (record, b"{", r"run\.json is damaged"),
        (state, state.read_bytes()[:-9], r"state\.safetensors is damaged"),
        (state, state.read_bytes().replace(rb"\"format\": 1", rb"\"format\": 2"), "has format 2"),
    ):
        whole = file.read_bytes()
        file.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=message):
            train_head(teacher, tmp_path, **SHORT)
        assert file.read_bytes() == damaged
        file.write_bytes(whole)


def test_a_run_stored_in_format_1_resumes(tmp_path, capsys):
    """The stored run was cut off after its second check. No later release may need it to be written again."""
    shutil.copytree(TEST_DATA / "training-run-1", tmp_path, dirs_exist_ok=True)
    stored, folder = load_file(tmp_path / "head" / STATE), tmp_path / "head"
    options = {"prompts": tmp_path / "prompts.txt", "layers": [0, 1, 2], "draft_vocab_size": 100, "epochs": 40}
    result = train_head(tmp_path / "target", folder, max_data_tokens=300, max_answer_tokens=12, **options)
    err = capsys.readouterr().err
    assert "Resuming" in err
    assert err.count("held-out") == 6
    head = load_file(folder / "model.safetensors")
    assert (head["d2t"] - stored["token_ids"]).tolist() == [-index for index in range(100)]
    assert result.data_tokens == sum(
        len(load_file(file)["tokens"]) for file in TEST_DATA.glob("training-run-1/*/*/shards/*")
    )


def test_a_stored_run_resumes_although_its_prompts_are_now_read_otherwise(tmp_path, caplog):
    """Its release dropped the spaces at a line's end. From then on, the run knows its prompts again."""
    shutil.copytree(TEST_DATA / "training-run-1", tmp_path, dirs_exist_ok=True)
    prompts, folder = tmp_path / "prompts.txt", tmp_path / "head"
    prompts.write_text(prompts.read_text().replace("\n", " \n"))
    shards = contents(folder / "training/shards")
    options = {"prompts": prompts, "layers": [0, 1, 2], "draft_vocab_size": 100, "epochs": 40, "keep_data": True}
    options |= {"max_data_tokens": 300, "max_answer_tokens": 12}
    train_head(tmp_path / "target", folder, **options)
    assert "It goes on with the data that it has" in caplog.text
    assert contents(folder / "training/shards") == shards
    for name in run.HEAD_FILES:
        (folder / name).unlink()
    prompts.write_text("other\nprompts\n")
    with pytest.raises(FileExistsError, match="differs in prompts"):
        train_head(tmp_path / "target", folder, **options)


if __name__ == "__main__":
    before_rename(pytest.MonkeyPatch(), STATE, die_mid_write, skip=3)
    train_head(*sys.argv[1:], **SHORT)
