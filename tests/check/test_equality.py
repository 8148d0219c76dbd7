"""The check of equality passes a sound engine, and names what breaks exactness."""

import pytest
import torch

from autodeploy.check.deployment import Deployment
from autodeploy.check.equality import check_equality
from autodeploy.kernels import ops
from autodeploy.testing import assert_same_output
from autodeploy.transforms import calls, module_name
from autodeploy.transforms.step import splice
from tests.end_to_end.hybrids.made import save_hybrid
from tests.models import random_prompts, save_edited
from tests.tiers import thorough


class SumsInTiles(torch.nn.Module):
    """As a kernel that takes another path, with other rounding, once it has a full tile of rows."""

    def forward(self, x):
        return x.clone() if len(x) < 8 else (x * 3) / 3


def add_a_kernel_that_depends_on_the_batch(module, context):
    if context.graph != "target":
        return 0
    [node] = (node for node in calls(module, ops.linear) if module_name(node) == "layers.1.mlp.down_proj")
    module.add_submodule("tiled", SumsInTiles())
    with module.graph.inserting_after(node):
        tiled = module.graph.call_module("tiled", (node,))
    tiled.meta = dict(node.meta)
    node.replace_all_uses_with(tiled, delete_user_cb=lambda user: user is not tiled)
    return 1


def test_every_run_is_what_it_says(tiny, tiny_draft):
    verdict = check_equality(Deployment(tiny, {"speculative_config": {"model": tiny_draft}}), random_prompts(2, 30))
    runs = {run["run"]: run for run in verdict.details["runs"]}
    assert verdict.status == "passed"
    assert list(runs) == [
        *("alone", "in batches of 3", "in batches of 6"),
        *("from the prefix cache", "in chunks of 19 with a fixed chain"),
    ]
    assert runs["alone"]["cached_tokens"] == 0 < runs["from the prefix cache"]["cached_tokens"]
    assert runs["in chunks of 19 with a fixed chain"]["accepted"] > 0


def test_a_kernel_whose_bits_depend_on_the_batch(tiny):
    fault = {"run": add_a_kernel_that_depends_on_the_batch, "before": "isolate_fallbacks"}
    with pytest.raises(AssertionError) as raised:
        assert_same_output(tiny, "auto", [[1, 2, 3]], transforms={"fault": fault})
    assert "requests differ in batches of" in str(raised.value)
    assert "The bits of the submodule tiled in layers.1.mlp.down_proj depend on the number" in str(raised.value)


def test_a_tree_whose_commit_moves_nothing(tiny, tiny_draft, monkeypatch):
    monkeypatch.setattr(splice, "_commit", lambda *_: None)
    tree = {"model": tiny_draft, "eagle_choices": [[0], [1], [0, 0], [1, 0]]}
    with pytest.raises(AssertionError, match=r"(?s)requests differ alone\. For .*No op of the target's graph depends"):
        assert_same_output(tiny, tree, "hello", transforms={"check": False})


def test_a_drafter_that_never_drafts_proves_nothing(tiny, tiny_draft, tmp_path):
    save_edited(tiny_draft, tmp_path, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    with pytest.raises(AssertionError, match="No draft was verified"):
        assert_same_output(tiny, {"model": tmp_path, "max_draft_len": 2}, "hello")


def test_bad_prompts_are_errors(tiny):
    for prompts, message in ([], "prompts is empty"), ([[999]], "outside the vocabulary"), ("x" * 200, "max_seq_len"):
        with pytest.raises(ValueError, match=message):
            assert_same_output(tiny, "auto", prompts)


@pytest.mark.parametrize("method", ["eagle3", thorough("eagle"), thorough("dflash")])
def test_a_head_passes(narrow, heads, method):
    assert_same_output(narrow, {"model": heads[method]}, "hello")


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{"quantization": "int4"}, {"max_batch_size": 1, "enable_prefix_caching": False}])
def test_a_hybrid_passes(tmp_path, options):
    assert_same_output(save_hybrid(tmp_path), {"model": tmp_path, "max_draft_len": 3}, **options)
