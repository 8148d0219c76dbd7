"""The suffix index, and engines that draft from it."""

import random
from typing import NamedTuple

import pytest

from autodeploy import LLM, AutodeployWarning, NGramDecodingConfig, SamplingParams
from autodeploy.cli.main import main
from autodeploy.core.speculative import PooledSalt
from autodeploy.core.step import Tree
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.request import Request, Sequence
from autodeploy.runtime.spec_decode.acceptance import AcceptanceStats
from autodeploy.runtime.spec_decode.drafts import Drafts
from autodeploy.runtime.spec_decode.suffixes import SuffixIndexes
from tests.models import outcome, random_prompts, solo, speculative

PROMPTS = random_prompts(6, 8, 30)
PARAMS = SamplingParams(max_tokens=60, logprobs=1, trace=True)


class Found(NamedTuple):
    tree: Tree
    chances: list


class Lookups:
    """The engine's indexes and drafts, without a model."""

    def __init__(self, drafts=8, depth=8, **options):
        config = NGramDecodingConfig(max_draft_len=depth, max_total_draft_tokens=drafts, **options)
        self.indexes, self.drafts = SuffixIndexes(config), Drafts(config, 0, AcceptanceStats())

    def started(self, tokens, salt=None):
        sequence = Sequence(Request(tokens, SamplingParams(), len(tokens) + 2000, {}, 0, id, cache_salt=salt))
        sequence.start()
        self.indexes.add(sequence)
        self.drafts.add(sequence)
        return sequence

    def finish(self, tokens, salt=None):
        self.indexes.share_text(self.started(tokens, salt))

    def draft(self, sequence):
        batch = Batch.open([sequence])
        batch.num_new = 1
        self.drafts.renew(batch, None, 32, None)
        return Found(self.drafts.tree(sequence), self.drafts.nodes(sequence)["suffix_prob"][1:].tolist())


def drafted(text, drafts=8, depth=8, earlier=(), **options):
    lookups = Lookups(drafts, depth, **options)
    for tokens in earlier:
        lookups.finish(tokens)
    return lookups.draft(lookups.started(text))


def paths(tree):
    found = []
    for token, parent in zip(*tree, strict=True):
        found.append((*found[parent], token) if found else ())
    return found


def test_what_followed_before_is_drafted_and_longer_matches_come_first():
    tree, chances = drafted([9, 3, 20, 21, 1, 2, 3, 10, 11, 12, 1, 2, 3], drafts=4, depth=3)
    assert tree == Tree([3, 10, 11, 12, 20], [-1, 0, 1, 2, 0])
    assert chances == pytest.approx([0.9 * 3 / 6, 4 / 7, 5 / 8, 0.1 / 4])


def test_the_sizes_of_a_match_are_honoured():
    text = [1, 2, 3, 10, 9, 3, 20, 8, 3, 20, 1, 2, 3]
    assert drafted(text, 1).tree.tokens == [3, 10]
    assert drafted(text, 1, max_matching_ngram_size=1).tree.tokens == [3, 20]
    assert drafted(text, 8, 1, min_matching_ngram_size=3).tree.tokens == [3, 10]
    assert drafted(text, min_matching_ngram_size=4).tree.tokens == [3]


@pytest.mark.parametrize("seed", range(10))
def test_every_path_occurs_in_the_text_and_the_longest_match_is_found(seed):
    rng, lookups = random.Random(seed), Lookups(16)
    sequence = lookups.started(rng.choices(range(rng.choice([3, 50])), k=3000))
    for _ in range(20):
        start = rng.randrange(2000)
        sequence.extend(sequence.tokens[start : start + 40])
        text = sequence.tokens
        tree, spelled = lookups.draft(sequence).tree, bytes(text)
        assert tuple(text[start + 40 : start + 41]) in paths(tree)
        assert all(bytes([text[-1], *path]) in spelled for path in paths(tree))


def test_earlier_requests_count_within_the_memory_limit():
    old, new = list(range(100, 140)), list(range(200, 240))
    assert drafted(old[:20], 3, earlier=[old, new]).tree.tokens == old[19:23]
    assert drafted(old[-9:], 3, earlier=[old, new]).tree.tokens == old[-1:]  # No match runs into the next text.
    assert drafted(old[:20], 3, earlier=[old, new], is_public_pool=False).tree.tokens == old[19:20]
    assert drafted(old[:20], 3, earlier=[old, new], max_pool_bytes=2**11).tree.tokens == old[19:20]
    assert drafted(new[:20], 3, earlier=[old, new], max_pool_bytes=2**11).tree.tokens == new[19:23]


def test_only_a_pooled_salt_has_a_pool_and_the_latest_eight_keep_theirs():
    lookups = Lookups(depth=1, drafts=1, max_pool_bytes=2**16)
    salts = [None, "plain", *map(PooledSalt, "abcdefghi")]
    running = [lookups.started([1, 2, 3], salt) for salt in salts]
    for number, salt in enumerate(salts):
        lookups.finish([1, 2, 3, 100 + number], salt)
    found = [lookups.draft(sequence).tree.tokens[1:] for sequence in running]
    assert found == [[100], [], [], *([100 + number] for number in range(3, 11))]


@pytest.mark.parametrize(
    "config",
    [
        "auto",
        NGramDecodingConfig(max_draft_len=4, max_matching_ngram_size=3),
        {"method": "suffix"},
        {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2},
        {"model": "ngram", "max_total_draft_tokens": 6},
    ],
)
def test_an_engine_without_a_drafter(narrow, config):
    llm = LLM(narrow, speculative_config=config)
    results = llm.generate(PROMPTS[:2], PARAMS)
    assert list(map(outcome, results)) == solo(LLM(narrow), PROMPTS[:2], PARAMS)
    assert all(0 < result.metrics.accepted < result.metrics.drafted for result in results)
    settled = llm.config.speculative_config
    largest = max(len(entry.tokens) - 1 for result in results for entry in result.trace)
    assert settled.is_automatic or largest == (settled.max_total_draft_tokens or settled.max_draft_len)
    assert set(llm.graphs) == {"target", "step"}


@pytest.mark.parametrize("shared", [True, False])
def test_a_repeated_request_is_drafted_from_the_first_unless_sharing_is_off(tiny, shared):
    llm = LLM(tiny, speculative_config=NGramDecodingConfig(max_draft_len=8, is_public_pool=shared))
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=60, speculate=False))  # This one shares nothing.
    first, second = (llm.generate(PROMPTS[0], PARAMS)[0] for _ in range(2))
    assert outcome(first) == outcome(second)
    assert first.metrics.accepted < 20
    assert second.metrics.accepted > 45 if shared else second.trace == first.trace


def test_a_merged_tree_is_the_union_of_the_two(tiny, tiny_draft):
    llm = speculative(tiny, tiny_draft, 3, {"suffix_drafts": True})
    [first] = llm.generate(PROMPTS[0], PARAMS)
    [merged], [alone] = llm.generate(PROMPTS[0], PARAMS), speculative(tiny, tiny_draft, 3).generate(PROMPTS[0], PARAMS)
    truth = first.outputs[0].token_ids
    assert outcome(merged) == outcome(alone)
    suffix_paths, both = (paths(Tree(result.trace[0].tokens, result.trace[0].parents)) for result in (alone, merged))
    assert set(both) == {*suffix_paths, *(tuple(truth[1:end]) for end in range(1, 5))}
    sizes = [len(paths(Tree(entry.tokens, entry.parents))) for entry in merged.trace]
    assert sizes == [len(set(paths(Tree(entry.tokens, entry.parents)))) for entry in merged.trace]
    assert min(sizes[:-3]) == 4 < max(sizes)
    assert merged.metrics.steps < alone.metrics.steps


def test_the_ratio_test_keeps_the_distribution_with_suffix_drafts(narrow):
    llm, prompt = LLM(narrow, speculative_config="auto"), PROMPTS[0]
    prompt = prompt + llm.generate(prompt, SamplingParams(max_tokens=40))[0].outputs[0].token_ids
    shares = []
    for options in ({"ratio_test": True}, {"speculate": False}):
        [result] = llm.generate(prompt, SamplingParams(max_tokens=3, temperature=1, top_k=3, n=1000, seed=0, **options))
        shares.append([sum(out.token_ids[1] == token for out in result.outputs) / 1000 for token in range(256)])
        assert (result.metrics.accepted > 100) == ("ratio_test" in options)
    assert shares[0] == pytest.approx(shares[1], abs=0.06)


def test_the_command_needs_no_drafter(tiny, capsys):
    assert main(["bench", str(tiny), "--draft", "auto", "--prompt", "a a a a a a", "--max-tokens", "20"]) == 0
    assert "Outputs identical: yes" in capsys.readouterr().out


def test_options_without_an_effect_are_named():
    with pytest.warns(AutodeployWarning, match="no effect.*is_keep_all=True, is_use_oldest=False"):
        NGramDecodingConfig(max_draft_len=3, is_keep_all=True, is_use_oldest=False)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("fast", "must be 'auto', a dict or a config"),
        ({"method": "ngram", "model": "some/model"}, "needs no model.*suffix_drafts=True"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 2}, "min_matching_ngram_size.*from 1 to 2"),
        ({"method": "suffix", "eagle_choices": [[0]]}, "no argument 'eagle_choices'"),
        ({"method": "suffix", "max_pool_bytes": 5}, "max_pool_bytes must be"),
        ({"method": "suffix", "max_concurrency": 0}, "max_concurrency must be"),
        ({"method": "suffix", "draft_len_schedule": {2: 3}}, "draft_len_schedule must map batch sizes"),
        ({"method": "suffix", "draft_len_schedule": [1, 3]}, "draft_len_schedule must map batch sizes"),
        ({"model": "x", "draft_len_schedule": {1: 2, 4: 3}}, "no batch size to more"),
        ({"model": "x", "max_draft_len": 3, "draft_len_schedule": {1: 2}}, r"map 1 to max_draft_len \(3\)"),
        ({"model": "x", "suffix_drafts": "yes"}, "suffix_drafts must be"),
        ({"model": "x", "suffix_drafts": {"max_concurrency": 2}}, "move them out of suffix_drafts"),
    ],
)
def test_bad_settings_are_refused(tiny, config, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny, speculative_config=config)
