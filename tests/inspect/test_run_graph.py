import pytest
import torch
import transformers

from autodeploy import LLM, SamplingParams
from autodeploy.inspect import run_graph
from autodeploy.kernels import ops
from autodeploy.transforms import module_name
from tests.end_to_end.hybrids.made import save_hybrid
from tests.factories.drafters.methods.mtp.assistants import save_gemma
from tests.runtime.gpu.emulation import emulated
from tests.tiers import thorough

IDS = list(range(3, 43))  # More than a page.


def first_tree(llm, ids=IDS):
    return llm.generate(ids, SamplingParams(max_tokens=9, trace=True))[0].trace[0]


@pytest.fixture(scope="module")
def pair(tiny, tiny_draft):
    drafting = {"model": tiny_draft, "max_draft_len": 3, "quantization": None}
    with LLM(tiny, dtype="float32", speculative_config=drafting) as llm:
        yield llm


def test_each_graph_of_a_pair_against_transformers(pair, tiny, tiny_draft):
    tree = first_tree(pair)
    for graph, folder, ids in (("target", tiny, IDS), ("draft", tiny_draft, [*IDS, tree.tokens[0]])):
        expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0]
        torch.testing.assert_close(run_graph(pair, graph, IDS)["logits"], expected, atol=1e-3, rtol=0)
    step = run_graph(pair, "step", IDS)
    assert step["tokens"].tolist() == tree.tokens[:1]
    assert (step["draft_tokens"].tolist(), step["draft_parents"].tolist()) == (tree.tokens, tree.parents)


def test_a_trace_has_the_probability_of_each_source(pair, tiny):
    tree = first_tree(pair)
    probs = run_graph(pair, "draft", IDS)["logits"][-1].softmax(0)
    assert tree.sources[:2] == [{}, {"drafter": pytest.approx(float(probs[tree.tokens[1]]))}]

    # Under the planner, each node says which of the two sources proposed it.
    answer = pair.generate(IDS, SamplingParams(max_tokens=20))[0].outputs[0].token_ids
    planned = LLM(tiny, dtype="float32", speculative_config={"model": tiny, "quantization": None})
    planned.generate(IDS, SamplingParams(max_tokens=20))
    trace = planned.generate(IDS, SamplingParams(max_tokens=20, trace=True))[0].trace
    nodes = [pair for entry in trace for pair in zip(entry.tokens[1:], entry.sources[1:], strict=True)]
    assert all(sources and all(0 <= prob <= 1 for prob in sources.values()) for _, sources in nodes)
    assert any(len(sources) == 2 for _, sources in nodes)
    assert {token for token, sources in nodes if "suffix" in sources} <= {*IDS, *answer}


def test_the_engines_caches_are_left_alone(tmp_path):
    llm = LLM(save_hybrid(tmp_path), kv_cache_config={"max_tokens": 128}, max_batch_size=2, max_seq_len=128)
    [result] = llm.generate(IDS[::-1], SamplingParams(max_tokens=1, logprobs=1))
    before = {name: tensor.clone() for name, tensor in llm.graphs["target"].named_buffers()}
    run_graph(llm, "step", IDS)
    logits = run_graph(llm, "target", IDS[::-1])["logits"]
    assert [int(logits[-1].argmax())] == result.outputs[0].token_ids
    assert any(name.startswith("states") for name in before)
    torch.testing.assert_close(dict(llm.graphs["target"].named_buffers()), before, atol=0, rtol=0, equal_nan=True)


def test_a_heads_graphs_get_what_the_step_gives_them_unless_told(narrow, heads):
    llm = LLM(narrow, speculative_config={"model": heads["eagle3"], "max_draft_len": 3, "eagle3_one_model": False})
    features = run_graph(llm, "target", IDS)["features"]
    assert torch.equal(run_graph(llm, "verify", IDS)["features"], features)
    assert run_graph(llm, "propose", IDS)["draft_tokens"].tolist() == first_tree(llm).tokens

    seen = {}
    results = run_graph(llm, "draft", IDS, watch=lambda node, value: seen.update({node: value}))
    given = {node.name: value for node, value in seen.items() if node.op == "placeholder"}
    assert given["tokens"].tolist() == [*IDS[1:], first_tree(llm).tokens[0]]
    assert torch.equal(given["hidden"], run_graph(llm, "draft_input", IDS, features=features)["hidden"])
    [head] = [node for node in seen if node.target is ops.packed_linear and module_name(node) == "lm_head"]
    assert seen[head] is results["logits"] and len(seen[head]) == len(IDS)

    changed = given["hidden"].index_fill(0, torch.tensor([30]), 1.0)
    same_rows = (run_graph(llm, "draft", IDS, hidden=changed)["logits"] == results["logits"]).all(1)
    assert same_rows.tolist() == [True] * 30 + [False] * 10


@pytest.mark.parametrize("method", [thorough("dflash"), thorough("assistant")])
def test_other_heads_give_the_logits_of_their_first_draft(method, narrow, heads, tmp_path):
    if method == "assistant":
        save_gemma(tmp_path)
    target, head, row = (narrow, heads["dflash"], 1) if method == "dflash" else (tmp_path, tmp_path / "assistant", 0)
    llm = LLM(target, speculative_config={"model": head, "max_draft_len": 2})
    assert int(run_graph(llm, "draft", IDS)["logits"][row].argmax()) == first_tree(llm).tokens[1]


@pytest.mark.thorough
@pytest.mark.emulated
def test_on_a_gpu(pair, tiny, tiny_draft):
    ids = IDS[:6]
    with emulated():
        drafting = {"model": tiny_draft, "max_draft_len": 3, "quantization": None}
        llm = LLM(tiny, device="cuda", dtype="float32", speculative_config=drafting, max_num_tokens=16)
        for graph in ("target", "draft", "step"):
            torch.testing.assert_close(run_graph(llm, graph, ids), run_graph(pair, graph, ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("graph", "ids", "inputs", "message"),
    [
        ("drafter", IDS, {}, "graph must be one of 'target', 'draft', 'step'"),
        ("target", "text", {}, "ids, not text"),
        ("target", [256], {}, "outside the vocabulary"),
        ("target", IDS, {"position": torch.arange(40)}, "Did you mean 'positions'"),
        ("target", IDS, {"positions": torch.arange(4)}, r"torch.int64 \[40\]; got torch.int64 \[4\]"),
        ("draft", [1] * 126, {}, "at most 125 tokens"),
    ],
)
def test_a_wrong_argument_is_named(pair, graph, ids, inputs, message):
    with pytest.raises(ValueError, match=message):
        run_graph(pair, graph, ids, **inputs)
