"""When an adapter's files are read."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from autodeploy import LoRARequest
from autodeploy.runtime.adapters.library import AdapterLibrary


class Adapter:
    def __init__(self, digest):
        self.digest = digest


class Files:
    def __init__(self, root):
        self.root, self.reads = root, []
        self.slow_read_began, self.slow_read_may_end = threading.Event(), threading.Event()

    def save(self, name, content):
        (self.root / name).mkdir(exist_ok=True)
        (self.root / name / "adapter_model.safetensors").write_bytes(content)
        return LoRARequest(name, 1, self.root / name)

    def read(self, path, name):
        self.reads.append(name)
        if name == "slow":
            self.slow_read_began.set()
            assert self.slow_read_may_end.wait(60)
        return Adapter((path / "adapter_model.safetensors").read_bytes())


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def test_a_folder_is_read_again_only_once_it_has_changed(files):
    library, request = AdapterLibrary(files, 2), files.save("a", b"first")
    running = library.get(request)
    assert library.get(request) is running
    files.save("a", b"the second")
    assert (library.get(request).digest, running.digest, files.reads) == (b"the second", b"first", ["a", "a"])


def test_memory_keeps_the_latest_and_those_in_use(files):
    library = AdapterLibrary(files, 1)
    a, b, c = (files.save(name, b"") for name in "abc")
    in_use = library.get(a)
    for request in (b, c, c, b):
        library.get(request)
    assert library.get(a) is in_use
    assert files.reads == list("abcb")


def test_a_pinned_adapter_outlives_its_files_until_it_is_forgotten(files):
    library, request = AdapterLibrary(files, 1), files.save("a", b"first")
    library.pin(request)
    shutil.rmtree(request.lora_path)
    library.get(files.save("b", b""))
    assert library.get(request).digest == b"first"
    library.forget(request)
    with pytest.raises(FileNotFoundError):
        library.get(request)


def test_a_slow_read_is_made_once_and_holds_up_no_other(files):
    library, slow = AdapterLibrary(files, 2), files.save("slow", b"s")
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(library.get, slow) for _ in range(2)]
        assert files.slow_read_began.wait(60)
        assert library.get(files.save("quick", b"q")).digest == b"q"
        files.slow_read_may_end.set()
    assert waiting[0].result() is waiting[1].result()
    assert files.reads == ["slow", "quick"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [(("", 1, "p"), "lora_name"), (("a", 0, "p"), "lora_int_id"), (("a", 1, ""), "lora_path"), ((1, "a", "p"), "name")],
)
def test_a_wrong_field_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        LoRARequest(*fields)
