"""The choice of a repository's GGUF files by a tag."""

import shutil

import pytest

from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.gguf.file_names import tagged_files
from tests.factories.checkpoint.quantized.originals import DATA

FILE = DATA / "gguf" / "llama3.gguf"
REPOSITORY = [
    *(f"m-{kind}.gguf" for kind in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "BF16", "f16", "Q4_0_4_4", "Q4_0")),
    *("mmproj-F16.gguf", "README.md", "a-Q2_K.gguf", "b-Q2_K.gguf"),
    *(f"{kind}-m-{tag}.gguf" for kind in ("mtp", "dflash", "eagle3", "dspark", "imatrix") for tag in ("Q4_0", "Q6_K")),
    *("m-IQ4_XS-imat.gguf", "m-IQ4_XS.imatrix.gguf", "m-imatrix-Q5_0.gguf", "m-mtp-Q4_0.gguf", "m_Q5_1.gguf"),
    *("m-q3_k-00001-of-00002.gguf", "m-q3_k-00002-of-00002.gguf", "m-q3_k.gguf"),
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
        ("m-Q8_0-00002-of-00002.gguf", REPOSITORY[-2:]),
        ("IQ4_XS", ["m-IQ4_XS-imat.gguf"]),
        ("Q5_0", ["m-imatrix-Q5_0.gguf"]),
        ("Q5_1", ["m_Q5_1.gguf"]),
        ("mtp-m-Q6_K", ["mtp-m-Q6_K.gguf"]),
        ("Q3_K", ["m-q3_k-00001-of-00002.gguf", "m-q3_k-00002-of-00002.gguf"]),
        ("m-q3_k.gguf", ["m-q3_k.gguf"]),
    ],
)
def test_only_the_named_type_is_fetched(tag, files, fetched, tmp_path, caplog):
    assert resolve(f"org/repo:{tag}") == tmp_path / files[0]
    assert fetched == files
    assert not caplog.text


def test_of_several_models_the_first_is_taken_and_the_others_are_named(fetched, caplog):
    resolve("org/repo:Q2_K")
    assert fetched == ["a-Q2_K.gguf"]
    assert "For b-Q2_K.gguf, give that name" in caplog.text


def test_a_repository_of_drafters_gives_one_of_them():
    assert tagged_files("org/repo", "Q8_0", ["eagle3-m-F16.gguf", "eagle3-m-Q8_0.gguf"]) == ["eagle3-m-Q8_0.gguf"]


@pytest.mark.parametrize("tag", ["Q4_K", "Q6_K"])
def test_a_type_that_no_model_has_lists_the_choices(tag, fetched):
    with pytest.raises(FileNotFoundError, match=r"no GGUF file .* m-Q4_K_M\.gguf"):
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
