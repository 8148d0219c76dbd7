import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.cli.main import main
from examples.onnx_speculation import generate
from tests.end_to_end.architectures.tiny import tiny_of
from tests.factories.drafters.heads.made import HEADS
from tests.factories.drafters.heads.reference import load_model, target_states
from tests.models import SMALL, eager_logits, random_prompts, save_tiny
from tests.paths import TEST_DATA


def export(*args):
    return main(["export", *map(str, args)])


def run(path, caches=None, **inputs):
    session = onnxruntime.InferenceSession(path)
    for graph_input in session.get_inputs():
        if graph_input.name.startswith(("past_key", "past_value")):
            empty = np.zeros((graph_input.shape[0], 0, graph_input.shape[2]), np.float32)
            inputs[graph_input.name] = caches[graph_input.name.replace("past", "present")] if caches else empty
    results = session.run(None, {name: np.asarray(value) for name, value in inputs.items()})
    return dict(zip((output.name for output in session.get_outputs()), results, strict=True))


def prefill(path, prompt):
    at = np.arange(len(prompt))
    return run(path, tokens=prompt, positions=at, logit_rows=at[:0], past_positions=at[:0], mask=at[:, None] >= at)


def test_the_example_gives_the_engines_tokens(tmp_path):
    head = TEST_DATA / "smollm2-135m-eagle3"
    assert export(SMALL, "--draft", head, "--output", tmp_path) == 0
    for file in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(file)
        assert {node.domain for node in onnx.load(file).graph.node} == {""}
    drafting = {"model": head, "max_draft_len": 3, "quantization": None}
    with LLM(SMALL, dtype="float32", speculative_config=drafting) as llm:
        [result] = llm.chat([{"role": "user", "content": "Why is the sky blue?"}], SamplingParams(max_tokens=48))
    tokens, accepted = generate(tmp_path, result.prompt_token_ids, 48)
    assert tokens == result.outputs[0].token_ids
    assert accepted >= result.metrics.accepted > 10  # The engine does not draft the last token.


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "llama4_text", "deepseek_v3", "gptj"])
def test_each_node_of_a_tree_equals_its_own_path(tmp_path, model_type, monkeypatch):
    monkeypatch.setattr("autodeploy.export.graph.LARGE", 1000)
    model, [prompt] = tiny_of(model_type), random_prompts(1, 36, 36)
    model.save_pretrained(tmp_path / "model")
    assert export(tmp_path / "model", "--output", tmp_path / "out") == 0
    path = (tmp_path / "out").rename(tmp_path / "moved") / "target.onnx"
    assert path.stat().st_size < path.with_suffix(".onnx.data").stat().st_size
    tokens, paths = [5, 6, 7, 8, 9], [[0], [0, 1], [0, 2], [0, 2, 3], [0, 2, 3, 4]]
    mask = [[True] * 36 + [node in path for node in range(5)] for path in paths]
    positions = {"positions": [35 + len(path) for path in paths], "past_positions": range(36)}
    actual = run(path, prefill(path, prompt), tokens=tokens, logit_rows=range(5), mask=mask, **positions)["logits"]
    expected = [eager_logits(model, prompt + [tokens[node] for node in path], [0])[0] for path in paths]
    torch.testing.assert_close(torch.from_numpy(actual), torch.stack(expected), atol=1e-4, rtol=0)


def test_a_dflash_head_drafts_as_in_the_engine(narrow, heads, tmp_path):
    assert export(narrow, "--draft", heads["dflash"], "--output", tmp_path) == 0
    facts, [prompt] = json.loads((tmp_path / "export.json").read_text())["drafter"], random_prompts(1, 9, 9)
    features = prefill(tmp_path / "target.onnx", prompt)["features"]
    expected = target_states(load_model(narrow), prompt, HEADS["dflash"].aux_hidden_layers)
    torch.testing.assert_close(torch.from_numpy(features), expected.float(), atol=1e-4, rtol=1e-4)
    llm = LLM(
        narrow, dtype="float32", speculative_config={"model": heads["dflash"], "max_draft_len": 4, "quantization": None}
    )
    root, *drafts = llm.generate(prompt, SamplingParams(max_tokens=9, trace=True))[0].trace[0].tokens
    size = facts["block_size"]
    block = {"tokens": [root] + [facts["mask_token_id"]] * (size - 1), "positions": range(9, 9 + size)}
    block |= {"context": features, "context_positions": range(9), "past_positions": np.arange(0)}
    out = run(
        tmp_path / "draft.onnx",
        **block,
        logit_rows=range(facts["first_draft"], size),
        mask=np.ones((size, 9 + size), bool),
    )
    assert out["token_ids"][out["logits"].argmax(1)].tolist() == drafts


def test_a_failed_export_leaves_nothing_and_harms_nothing(tiny, tiny_draft, tmp_path, monkeypatch, capsys):
    (kept := tmp_path / "full" / "notes.txt").parent.mkdir()
    kept.write_text("mine")
    assert export(tiny, "--output", kept.parent) == export(tiny, "--output", kept) == 1
    assert export(tiny, "--draft", "auto", "--output", tmp_path / "out") == 1
    real = onnx.save

    def save(model, path):
        real(model, path)
        if path.stem == "draft":
            raise OSError("No space left on device")

    monkeypatch.setattr(onnx, "save", save)
    assert export(tiny, "--draft", tiny_draft, "--output", tmp_path / "out") == 1
    assert [str(file) for file in tmp_path.rglob("*")] == [str(kept.parent), str(kept)]
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("not an empty folder", "no graph to export", "No space left"))


def test_an_export_that_would_be_wrong_is_refused(tiny, tmp_path, monkeypatch, capsys):
    from autodeploy.export.row_ops import RULES
    from autodeploy.kernels import ops

    assert (
        export(
            save_tiny(tmp_path / "model", "lfm2", layer_types=["conv", "full_attention"]), "--output", tmp_path / "out"
        )
        == 1
    )
    monkeypatch.setitem(RULES, ops.rope, lambda w, x, cos, sin: x)
    assert export(tiny, "--output", tmp_path / "out") == 1
    assert "would be wrong" in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()
