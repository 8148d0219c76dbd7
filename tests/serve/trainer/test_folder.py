"""What a request may make the server read."""

import json
import os

import pytest

from autodeploy.serve.trainer.folder import TrainerFolder

WEIGHTS, ADAPTER, INDEX = "model.safetensors", "adapter_model.safetensors", "model.safetensors.index.json"


@pytest.fixture
def root(tmp_path):
    for folder in ("root/step", "root-other"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "root-other" / WEIGHTS).touch()
    return tmp_path / "root"


def index_of(shard):
    return json.dumps({"weight_map": {"a": shard}})


def test_links_and_dots_that_stay_inside_are_followed(root):
    (root / "blob").touch()
    (root / "step" / WEIGHTS).symlink_to("../blob")
    (root / "step" / "optimizer.pt").touch()
    (root / "latest").symlink_to("step")
    (root.parent / "alias").symlink_to("root")
    folder = TrainerFolder(root.parent / "alias")
    for given in ("step", "latest", "step/../step/", str(root / "step"), str(root.parent / "alias" / "latest")):
        assert folder.checkpoint(given) == root / "step"


@pytest.mark.parametrize("kind", ["adapter", "checkpoint"])
def test_a_folder_outside_is_refused_alike_whether_it_exists_or_not(root, kind):
    (root / "link").symlink_to("../root-other")
    check = getattr(TrainerFolder(root), kind)
    for given in ("..", "../root-other", "../absent", "link", "link/absent", "step/../..", f"{root}-other"):
        with pytest.raises(PermissionError, match="is outside this server's --trainer-dir"):
            check(given)
    for given in ("org/model", "org/model:Q4_K_M", "~"):
        with pytest.raises(NotADirectoryError, match="Nothing is fetched"):
            check(given)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("adapter", name) for name in (ADAPTER, "adapter_config.json")),
        *(("checkpoint", name) for name in (WEIGHTS, INDEX, "config.json", "quantize_config.json")),
    ],
)
def test_a_file_that_is_no_plain_one_inside_is_refused(root, kind, name):
    check, file = getattr(TrainerFolder(root), kind), root / "step" / name
    for target in (WEIGHTS, "absent"):
        file.symlink_to(root.parent / "root-other" / target)
        with pytest.raises(PermissionError, match="is a link to a place outside"):
            check("step")
        file.unlink()
    os.mkfifo(file)  # Opening it would wait for ever.
    with pytest.raises(ValueError, match="is not a regular file"):
        check("step")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({INDEX: index_of(f"../../root-other/{WEIGHTS}")}, "names a file outside its folder"),
        ({INDEX: index_of(f"link/{WEIGHTS}")}, "is a link to a place outside"),
        ({"config.json": json.dumps({"transformers_weights": f"link/{WEIGHTS}"})}, "is a link to a place outside"),
        ({INDEX: index_of("shard.bin")}, "is not safetensors"),
        ({"config.json": '{"transformers_weights": "w.pt"}', "w.pt": "", WEIGHTS: ""}, "is not safetensors"),
        ({"pytorch_model.bin": ""}, "is not safetensors"),
        ({"adapter_config.json": "{}", "adapter_model.bin": "", WEIGHTS: ""}, "is not safetensors"),
    ],
)
def test_a_checkpoints_files_cannot_lead_elsewhere_or_to_a_pickle(root, files, message):
    (root / "step" / "link").symlink_to("../../root-other")
    for name, text in files.items():
        (root / "step" / name).write_text(text)
    with pytest.raises((ValueError, OSError), match=message):
        TrainerFolder(root).checkpoint("step")


def test_an_adapter_is_never_unpickled(root):
    (root / "step" / "adapter_model.bin").touch()
    with pytest.raises(ValueError, match="is not safetensors"):
        TrainerFolder(root).adapter("step")
    (root / "step" / ADAPTER).symlink_to("absent")  # Its reader would go on to the pickle.
    with pytest.raises(FileNotFoundError, match="is a link to nothing"):
        TrainerFolder(root).adapter("step")
