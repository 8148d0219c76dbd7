import json
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
import transformers

from autodeploy import LLM, SamplingParams
from autodeploy.cli.main import main
from autodeploy.inspect.folding import Repeat, fold
from tests.heads.made import FAVOURED
from tests.models import save_tiny

MARKUP = ["</text></svg><h1>", "<script>document.title='run'</script>", "<img src=x>", "&amp;\"'"]


@pytest.fixture
def inspect(capsys):
    def command(*args, code=0):
        assert main(["inspect", *map(str, args)]) == code
        return capsys.readouterr()[code]

    return command


def test_the_summary(inspect, narrow, heads):
    out = inspect(narrow, "--draft", heads["eagle3"])
    matches = {
        tuple(line.split()[:2]): line.split()[2] for line in out.splitlines() if line.startswith(("target ", "draft "))
    }
    llm = LLM(narrow, speculative_config={"model": heads["eagle3"]})
    assert matches == {own[:2]: str(own.matches) for own in llm.report if own.graph in ("target", "draft")}
    assert "Captured: output of layer 1, output of layer 3, output of layer 4" in out
    assert "midlayer.mlp.up_proj.weight -> model.layers.*.mlp.up_proj.weight" in out
    assert "t2d -> not loaded" in out
    assert "Left on ATen in target: nothing" in out


def test_configs_are_enough_for_a_model_that_fits_no_machine(inspect, tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 2**16, "intermediate_size": 2**18, "num_local_experts": 64}
    transformers.MixtralConfig(**sizes).save_pretrained(tmp_path)
    assert "block_sparse_moe" in inspect(tmp_path, "--draft", tmp_path).partition("These rules would apply")[2]
    keys = {f"model.layers.{layer}.block_sparse_moe.experts.0.w2.weight": "absent.safetensors" for layer in range(2)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": keys | {"\x1b[2J": "absent"}}))
    out = inspect(tmp_path)
    assert "experts.*.w2.weight -> model.layers.*.mlp.experts.down_proj (2 keys)" in out
    assert "\x1b" not in out


def test_ops_left_on_aten_are_named(inspect, tmp_path, monkeypatch):
    monkeypatch.setitem(transformers.activations.ACT2FN, "laplace", lambda: torch.atan)
    out = inspect(save_tiny(tmp_path, hidden_act="laplace"))
    assert "atan" in out.partition("Left on ATen in target:")[2]


def test_one_pass(inspect, tiny, tiny_draft):
    before, after = (inspect(tiny, "--after", name) for name in ("shard", "fuse_qkv"))
    assert (before.count("autodeploy.linear("), after.count("autodeploy.linear(")) == (21, 13)
    changes = [line[0] for line in inspect(tiny, "--diff", "fuse_qkv").splitlines() if "autodeploy.linear(" in line]
    assert changes.count("-") - changes.count("+") == 8
    assert "changed nothing" in inspect(tiny, "--diff", "shard")
    assert "verify_tree_greedy" in inspect(tiny, "--after", "splice")
    assert "int8" in inspect(tiny, "--draft", tiny_draft, "--after", "pack_weights", "--graph", "draft")
    assert "'fuse_qkv'" in inspect(tiny, "--after", "fuse", code=1)
    assert "needs some text, --html and --draft" in inspect(tiny, "--prompt", "hi", code=1)
    assert "folder that exists" in inspect(tiny, "--html", tiny / "no" / "page.html", code=1)


def test_folding():
    assert fold("xabcabcabcy") == [0, Repeat(1, 3, 3, [1, 2, 3]), 10]
    assert fold("xababxabab") == [Repeat(0, 5, 2, [0, Repeat(1, 2, 2, [1, 2])])]
    assert fold("abc") == [0, 1, 2]


class Page(HTMLParser):
    """Each piece of text, with the id or class of each element around it."""

    def __init__(self, text):
        super().__init__()
        self.tags, self._texts, self._open = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self._open += [] if tag == "meta" else [dict(attrs).get("id") or dict(attrs).get("class")]

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        self._texts.append((set(self._open), data))

    def texts(self, *names):
        return [text for around, text in self._texts if around >= set(names) and text.strip()]


@pytest.mark.parametrize("reader", ["file", "chromium"])
def test_the_page(inspect, narrow, heads, tmp_path, reader):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if reader == "chromium" and not browser:
        pytest.skip("needs Chromium")
    target = shutil.copytree(narrow, tmp_path / "<b>model")
    tokenizer = json.loads((target / "tokenizer.json").read_text())
    spelled = dict(zip(FAVOURED, MARKUP, strict=True))
    tokenizer["model"]["vocab"] = {
        spelled.get(at, text).replace(" ", "Ġ"): at for text, at in tokenizer["model"]["vocab"].items()
    }
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))
    file, prompt = tmp_path / "page.html", "</pre><i>"
    inspect(target, "--draft", heads["eagle3"], "--draft-len", 3, "--html", file, "--prompt", prompt, "--raw")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    command = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", file.as_uri()]
    page = Page(file.read_text() if reader == "file" else subprocess.check_output(command, text=True, timeout=200))

    assert not {"script", "img", "b", "i", "link"} & set(page.tags)
    assert page.tags.count("h1") == 1
    assert page.texts("step", "target").count("paged_attention [64]") <= 3
    assert page.texts("step", "capture") == [*(f"output of layer {layer}" for layer in (1, 3, 4)), "features"]
    assert "verify_tree_greedy" in page.texts("step", "accept")
    assert "grow_trees" in page.texts("step", "draft")
    assert page.texts("step", "frame")
    assert any(line.startswith("+") and "rms_norm" in line for line in page.texts("passes"))

    llm = LLM(target, speculative_config={"model": heads["eagle3"], "max_draft_len": 3})
    [result] = llm.generate(prompt, SamplingParams(max_tokens=48, trace=True))
    assert "".join(page.texts("prompt")).strip() == prompt
    assert "".join(page.texts("answer")).strip() == result.outputs[0].text
    accepted = [entry.tokens[node] for entry in result.trace for node in reversed(entry.accepted)]
    assert page.texts("trees", "accepted") == [spelled[token].replace(" ", "·") for token in accepted] != []
