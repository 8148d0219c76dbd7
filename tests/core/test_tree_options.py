import dataclasses

import pytest

from autodeploy import LLM, AutodeployWarning, Eagle3DecodingConfig, SamplingParams
from tests.factories.drafters.heads.probe import DYNAMIC


def config(**options):
    return Eagle3DecodingConfig(speculative_model="head", **options)


@pytest.mark.parametrize("choices", [[[0, 0], [1], [0], [1]], "[[1], [0, 0], [0]]", " [(0,), (1,), (0, 0)]\n"])
def test_choices_are_sorted_and_set_the_sizes(choices):
    made = config(eagle_choices=choices)
    assert (made.eagle_choices, made.max_draft_len, made.max_total_draft_tokens) == ([[0], [1], [0, 0]], 2, 3)
    assert dataclasses.replace(made) == made
    with pytest.warns(AutodeployWarning, match="resets max_draft_len to 2") as caught:
        assert config(eagle_choices=choices, max_draft_len=3) == made
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eagle_choices": [[0], [1, 0]]}, r"has the path \[1, 0\], but not its parent \[1\]"),
        ({"eagle_choices": []}, "must list paths"),
        ({"eagle_choices": [0, 1]}, "must list paths"),
        ({"eagle_choices": [[]]}, "each 1 to 32 long"),
        ({"eagle_choices": [[0] * 33]}, "each 1 to 32 long"),
        ({"eagle_choices": [[-1]]}, "ranks from 0"),
        ({"eagle_choices": [[0.0]]}, "ranks from 0"),
        ({"eagle_choices": [[a, b] for a in range(16) for b in range(16)]}, "more than 255"),
        ({"eagle_choices": "__import__('os')"}, "must list paths"),
        ({"eagle_choices": "[" * 60_000}, "must list paths"),
        ({"eagle_choices": "[0]" * 10**6}, "longer than"),
        ({"eagle_choices": [[0]], **DYNAMIC}, "exclude each other"),
        ({"use_dynamic_tree": True, "dynamic_tree_max_topK": 3}, "needs dynamic_tree_max_topK and max_total"),
        ({"dynamic_tree_max_topK": 3}, "needs use_dynamic_tree"),
        (DYNAMIC | {"dynamic_tree_max_topK": 0}, "dynamic_tree_max_topK must be"),
        (DYNAMIC | {"max_total_draft_tokens": 256}, "max_total_draft_tokens must be"),
        ({"max_draft_len": 3, "max_total_draft_tokens": 9}, "must equal max_draft_len"),
        ({"eagle3_layers_to_capture": {-2}}, "must hold layer numbers"),
        ({"eagle3_layers_to_capture": 3}, "must hold layer numbers"),
        ({"eagle3_one_model": "no"}, "eagle3_one_model"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"dynamic_tree_max_topk": 3}, "Did you mean 'dynamic_tree_max_topK'"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        config(**options)


def test_vllms_name_for_a_tree_that_outgrows_the_step(narrow, heads, caplog):
    drafting = {"method": "eagle3", "model": heads["eagle3"], "speculative_token_tree": "[(0,), (1,), (0, 0), (1, 0)]"}
    llm = LLM(narrow, speculative_config=drafting, max_num_tokens=4)
    assert llm.generate([1], SamplingParams(max_tokens=9, trace=True))[0].trace[0].parents == [-1, 0, 0, 1]
    assert "only the first 3 of a tree's 4 drafts" in caplog.text
