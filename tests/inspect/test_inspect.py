import itertools
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
import transformers

from autodeploy import LLM, SamplingParams
from autodeploy.base import device
from autodeploy.cli.main import main
from autodeploy.compat.options import engine_config
from autodeploy.inspect.difference import difference_lines, folded
from autodeploy.inspect.folding import Repeat, fold
from autodeploy.inspect.inspection import Inspection
from autodeploy.inspect.step_picture import draw_step
from autodeploy.inspect.step_sections import sections
from autodeploy.kernels import ops
from autodeploy.kernels.weight_format import INT8
from autodeploy.transforms import calls, emit
from tests.adapters import adapted
from tests.factories.checkpoint.layouts import edit_json
from tests.factories.checkpoint.quantized.originals import DATA, safetensors_original
from tests.factories.drafters.heads.made import FAVOURED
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
    assert matches == {entry[:2]: str(entry.matches) for entry in llm.report if entry.graph in ("target", "draft")}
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


def test_an_adapter_has_its_keys_and_its_bases_formats(inspect, tmp_path):
    adapted(safetensors_original(), tmp_path, target_modules=["q_proj"])
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(DATA / "awq"))
    found = json.loads(inspect(tmp_path, "--json", "--html", tmp_path / "page.html"))
    assert (found["model"], found["adapter"]) == (str(DATA / "awq"), str(tmp_path))
    formats = {node["module"]: node["weight_format"] for node in found["steps"]["step"] if node["weight_format"]}
    assert formats["layers.0.self_attn.o_proj"] == "uint4,scale=float16,zero_points"
    names = [f"model.layers.{layer}.self_attn.q_proj.lora_{part}" for layer in range(2) for part in "AB"]
    assert found["keys"]["adapter"]["names"] == {f"base_model.model.{name}.weight": name for name in names}


def test_a_pass_can_be_switched_off(inspect, tiny):
    out = inspect(tiny, "--transforms", '{"fuse_qkv": false}', "--after", "pack_weights")
    assert "self_attn.k_proj" in out and "self_attn.qkv" not in out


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


def test_a_gpu_has_passes_of_its_own(inspect, tiny, tiny_draft, tmp_path, monkeypatch):
    """A model without its weights is enough."""
    monkeypatch.setattr(device, "gpu_problem", lambda index: None)
    shutil.copy(tiny / "config.json", tmp_path)
    on_gpu = tmp_path, "--device", "cuda", "--dtype", "bfloat16"
    matches = dict(re.findall(r"^step +(fuse_\w+) +(\d+) ", inspect(*on_gpu), re.MULTILINE))
    assert [matches[f"fuse_{name}"] for name in ("rotations", "regions", "rounding")] == ["4", "10", "17"]
    rotations = inspect(*on_gpu, "--diff", "fuse_rotations")
    assert len(re.findall(r"^-.*autodeploy.rope\(", rotations, re.MULTILINE)) == 8
    assert len(re.findall(r"^\+.*autodeploy.paged_attention\(.*angles=", rotations, re.MULTILINE)) == 4
    regions = inspect(*on_gpu, "--diff", "fuse_regions")
    assert re.search(r"^\+region\w*: .* = FusedRegion\(.*\n\+ +\w+: .* = autodeploy.rms_norm\(", regions, re.MULTILINE)
    rounding = inspect(*on_gpu, "--diff", "fuse_rounding")
    assert re.search(r"^\+\w+: \(bfloat16\[1, 64\]\) = FusedRegion\(", rounding, re.MULTILINE)
    inspect(*on_gpu, "--draft", tiny_draft, "--html", page := tmp_path / "page.html")
    assert "fuse_rounding" in page.read_text() and "fuse_rounding" not in inspect(tmp_path, "--device", "cpu")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "hi", "--json"], "--prompt needs --profile, or else --draft"),
        (["--prompt", "", "--profile"], "--prompt is empty"),
        (["--after", ""], "--after is empty"),
        (["--tokenizer", "other"], "need --prompt or --profile"),
        (["--html", "no/such/page.html"], "folder that exists"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(inspect, tiny, flags, message):
    assert message in inspect(tiny, *flags, code=1)


def test_a_diff_has_only_what_the_pass_changed(tiny):
    def halve(module, context):
        gemm = calls(module, ops.linear)[1]
        users, halved = list(gemm.users), emit(gemm.next, torch.ops.aten.mul.Tensor, gemm, 0.5)
        for user in users:
            user.replace_input_with(gemm, halved)

    config = engine_config(tiny, {"transforms": {"halve": {"run": halve, "after": "fuse_qkv"}}})
    inspection = Inspection(config, keep_listings=True)

    def changes(name):
        hunks = inspection.difference("target", name)
        return {hunk.title: [sign + entry.op for sign, entry, _ in hunk.changes] for hunk in hunks}

    # It also moves every weight, and gives the three projections' users new inputs.
    fused = ["-linear"] * 3 + ["+cat", "+linear"] + ["+narrow"] * 3
    assert {title: sorted(lines) for title, lines in changes("fuse_qkv").items()} == {
        f"layers.{layer}": sorted(fused) for layer in range(4)
    }
    idle = [
        entry.name
        for entry in inspection.report
        if not entry.matches and entry.name != "halve" and entry.name in inspection.listings["target"]
    ]
    assert "insert_images" in idle
    assert not any(map(changes, idle))
    assert changes("halve") == {"layers.0": ["-add", "+mul", "+add"]}
    lines = difference_lines(folded(inspection.difference("target", "fuse_qkv")))
    assert lines[0] == "@@ layers.0, and the same in 3 more layers"
    assert sum("# layers.0.self_attn.k_proj; now narrow" in line for line in lines) == 1
    assert len(lines) == 1 + len(fused)


def test_json(inspect, tiny, tiny_draft):
    flags = "--draft", tiny_draft, "--draft-len", 2, "--prompt", "hi", "--max-tokens", 8, "--diff", "fuse_gate_up"
    found = json.loads(inspect(tiny, "--json", *flags))
    assert (found["model"], found["draft"], found["profile"]) == (str(tiny), str(tiny_draft), None)
    assert found["fallbacks"] == {"target": [], "draft": []}
    assert found["keys"]["target"]["names"]["lm_head.weight"] == "lm_head.weight"
    assert {entry["matches"] for entry in found["passes"] if entry["name"] == "fuse_qkv"} == {4}
    nodes = found["steps"]["step"]
    assert {source for node in nodes for source in node["inputs"]} < {node["name"] for node in nodes}
    gemms = [(node["graph"], node["weight_format"]) for node in nodes if node["module"] == "layers.2.self_attn.qkv"]
    assert gemms == [("target", "float32"), *[("draft", str(INT8))] * 2]
    added = found["diff"]["added"]
    assert [node["module"] for node in added] == [f"layers.{layer}.mlp.gate_up" for layer in range(4)]
    assert [node["successor"] for node in found["diff"]["removed"] if node["op"] == "mul"] == [
        node["name"] for node in added
    ]
    root, draft, _ = found["answer"]["trees"][0]
    assert (root["token"], root["sources"]) == (found["answer"]["token_ids"][0], {})
    assert (draft["parent"], list(draft["sources"])) == (0, ["drafter"])


@pytest.mark.parametrize("is_one_graph", [True, False])
def test_the_drafts_edges(narrow, heads, is_one_graph):
    drafting = {"model": heads["eagle3"], "max_draft_len": 4, "eagle3_one_model": is_one_graph}
    inspection = Inspection(engine_config(narrow, {"speculative_config": drafting}), keep_listings=False)
    picture = draw_step(sections(list(inspection.steps.values()), inspection.models, inspection.captured))
    labels = [box.item.label for box in picture.boxes]
    edges = {(labels[edge.source], labels[edge.user]): edge.style for edge in picture.edges}
    path = ["features", "gather_rows", "run “draft_input”", "run “draft”", "process_logits", "add_noise"]
    assert set(itertools.pairwise([*path, "rank_drafts", "grow_trees", "select_trees"])) < edges.keys()
    assert ("accepted_paths", "begin_draft") in edges
    assert "back" in edges["grow_trees", "run “draft”"]
    assert labels.count("run “draft”") == 1
    assert "\N{MULTIPLICATION SIGN} 4" in [frame.text for frame in picture.frames]

    runs = [(edge.source, re.match(r"M\d+ (\d+)H(\d+)V([\d.]+)", edge.path)) for edge in picture.edges]
    runs = [(source, found[2], *sorted(map(float, found.group(1, 3)))) for source, found in runs if found]
    assert len(runs) > 20
    for (source, x, top, bottom), (other, other_x, other_top, other_bottom) in itertools.combinations(runs, 2):
        assert source == other or x != other_x or bottom < other_top or other_bottom < top


def test_folding():
    assert fold("xabcabcabcy") == [0, Repeat(1, 3, 3, [1, 2, 3]), 10]
    assert fold("xababxabab") == [Repeat(0, 5, 2, [0, Repeat(1, 2, 2, [1, 2])])]
    assert fold("abc") == [0, 1, 2]


class Page(HTMLParser):
    """Each piece of text, with the ids and classes of each element around it."""

    def __init__(self, text):
        super().__init__()
        self.tags, self._texts, self._open = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        names = f"{dict(attrs).get('id', '')} {dict(attrs).get('class', '')}"
        self._open += [] if tag in ("meta", "br") else [names.split()]

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        self._texts.append((set().union(*self._open), data))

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
    drafting = "--draft", heads["eagle3"], "--draft-len", 3
    inspect(target, *drafting, "--html", file, "--prompt", prompt, "--raw", "--profile")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", file.as_uri()]
    page = Page(file.read_text() if reader == "file" else subprocess.check_output(command, text=True, timeout=200))

    assert not {"script", "img", "b", "i", "link"} & set(page.tags)
    assert page.tags.count("h1") == 1
    assert page.texts("step", "target").count("paged_attention [64]") <= 3
    assert page.texts("step", "capture") == [*(f"output of layer {layer}" for layer in (1, 3, 4)), "features"]
    assert "verify_tree_greedy" in page.texts("step", "accept")
    assert "grow_trees" in page.texts("step", "draft")
    assert page.texts("step", "frame")
    for part, form in (("target", "float32"), ("drafter", "int8")):
        assert "layers.*.self_attn.qkv" in page.texts("step", part, "module")
        assert form in page.texts("step", part, "format")
    for name in ("plain", "verify", "draft"):
        assert {"layers.*.mlp.gate_up", "packed_linear"} < set(page.texts("profile", f"{name}-pass"))
    assert any(line.startswith("+") and "rms_norm" in line for line in page.texts("passes"))

    llm = LLM(target, speculative_config={"model": heads["eagle3"], "max_draft_len": 3})
    [result] = llm.generate(prompt, SamplingParams(max_tokens=48, trace=True))
    assert "".join(page.texts("prompt")).strip() == prompt
    assert "".join(page.texts("answer")).strip() == result.outputs[0].text
    accepted = [entry.tokens[node] for entry in result.trace for node in reversed(entry.accepted)]
    assert page.texts("trees", "accepted", "token") == [spelled[token].replace(" ", "·") for token in accepted] != []
    claims = [entry.sources[node]["drafter"] for entry in result.trace for node in reversed(entry.accepted)]
    assert page.texts("trees", "accepted", "by-drafter") == [f"D {claim:.0%}" for claim in claims]
