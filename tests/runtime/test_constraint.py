"""The masks of a batch's trees, and that drafts never decide whether or where a grammar fails."""

import functools
import itertools
import multiprocessing
import random

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from autodeploy.core.step import Tree
from autodeploy.runtime import constraint as module
from autodeploy.runtime.constraint import Constraint, follow, masks_of, pruned

A, B, C, STOP = range(4)
WORDS = [bytes(letters) for size in (2, 3) for letters in itertools.product(b"abc", repeat=size)]
PATTERNS = ["(ab|c)*", "a{3}b{2,9}c", "[abc]*a[abc]{9}", "(a|bb|ccc){4}"]


class Vocabulary:
    tokens = (b"a", b"b", b"c", b"\xff<stop>", *WORDS, b"\xff<end>")
    eos_token_id, bos_token_id = len(tokens) - 1, None

    def __call__(self, text):
        return [self.tokens.index(bytes([letter])) for letter in text if letter in b"abc"]


TOKENIZER = LLTokenizer(TokenizerWrapper(Vocabulary()))


def constraint_of(pattern, endings=(STOP,), **limits):
    grammar = LLMatcher.grammar_from_regex(pattern)
    new_matcher = functools.partial(LLMatcher, TOKENIZER, grammar, log_level=0, limits=LLParserLimits(**limits))
    return Constraint(new_matcher, TOKENIZER.eos_token, endings)


def tokens_in(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def drawn(mask, seed, position):
    """As in the engine, the draw depends on the mask and the position, and on no draft."""
    tokens = [token for token in tokens_in(mask) if token < TOKENIZER.eos_token]
    return random.Random(f"{seed} {position}").choice(tokens)


def random_tree(rng, right_drafts, size):
    """A chain that will be accepted, among branches that mostly will not."""
    tree = Tree([0, *right_drafts], list(range(-1, len(right_drafts))))
    for _ in range(size):
        tree.parents.append(rng.randrange(len(tree.tokens)))
        tree.tokens.append(rng.randrange(TOKENIZER.eos_token))
    return tree


def accepted_tokens(tree, masks, seed, position):
    """Walks a tree in which a node without a mask allows everything."""
    children = {pair: node for node, pair in reversed(list(enumerate(zip(*tree, strict=True))))}
    node, tokens = 0, []
    while node is not None:
        tokens.append(drawn(masks.get(node, np.full_like(masks[0], 0xFFFFFFFF)), seed, position + len(tokens)))
        node = children.get((tokens[-1], node))
    return tokens


def take_all(constraint, tokens, answer):
    """Adds the tokens to the answer, and then its reason to end if it has one."""
    for token in tokens:
        try:
            is_over = constraint.take(token)
        except ValueError as error:
            return answer.append(str(error))
        answer.append(token)
        if is_over or token == STOP or len(answer) == 40:
            return answer.append("end")
    return None


def answers(constraints, tree_of, *, may_drop=False, together=True):
    made = [[] for _ in constraints]
    while running := [seed for seed, answer in enumerate(made) if not (answer and isinstance(answer[-1], str))]:
        trees = [tree_of(seed, len(made[seed])) for seed in running]
        results = masks_of([constraints[seed] for seed in running], trees, may_drop=may_drop)
        accepted = {}
        for seed, tree, masks in zip(running, trees, results, strict=True):
            if isinstance(masks, BaseException):
                made[seed].append(str(masks))
                continue
            if may_drop:
                kept = pruned(tree, masks, keep_first_forbidden=False)
                parents = [-1, *(kept.index(tree.parents[node]) for node in kept[1:])]
                tree, masks = Tree([tree.tokens[node] for node in kept], parents), dict(enumerate(map(masks.get, kept)))
            accepted[seed] = accepted_tokens(tree, masks, seed, len(made[seed]))
        if together:
            follow([constraints[seed] for seed in accepted], list(accepted.values()))
        for seed, tokens in accepted.items():
            take_all(constraints[seed], tokens, made[seed])
    return made


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("may_drop", [False, True])
@pytest.mark.parametrize("endings", [(), (STOP,)])
def test_drafts_change_no_token_end_or_failure(endings, may_drop, together):
    def batch():
        budgets = 60, 150, 300, 10_000
        return [constraint_of(pattern, endings, max_lexer_states=states) for pattern in PATTERNS for states in budgets]

    def drafted(seed, position):
        right = [token for token in expected[seed][position : position + rng.randrange(5)] if isinstance(token, int)]
        return random_tree(rng, right, 8)

    rng = random.Random(0)
    expected = answers(batch(), lambda *_: Tree.root(0), together=False)
    assert {"cannot be followed" in answer[-1] for answer in expected if len(answer) > 2} == {False, True}
    assert answers(batch(), drafted, may_drop=may_drop, together=together) == expected


def test_only_allowed_drafts_get_masks():
    tree = Tree([0, A, B, B, STOP, C, STOP], [-1, 0, 0, 1, 1, 2, 3])
    masks = constraint_of("ab+").masks(tree)
    assert sorted(masks) == [0, 1, 3, 6]
    assert [STOP in tokens_in(masks[node]) for node in (0, 1, 3)] == [False, False, True]
    assert masks[6].min() == 0xFFFFFFFF
    assert pruned(tree, masks, keep_first_forbidden=False) == [0, 1, 3, 6]


def test_a_chain_can_keep_its_first_forbidden_draft():
    chain = Tree([0, A, C, B], [-1, 0, 1, 2])
    assert pruned(chain, constraint_of("ab+").masks(chain), keep_first_forbidden=True) == [0, 1, 2]


def test_a_batch_computes_its_masks_together_and_take_computes_none(monkeypatch):
    def keep_mask(point, mask):
        is_row_of_a_batch.append(mask.base is not None)
        return keep(point, mask)

    is_row_of_a_batch, keep = [], module.Point.keep_mask
    monkeypatch.setattr(module.Point, "keep_mask", keep_mask)
    constraints = [constraint_of("[ab]+") for _ in range(3)]
    masks_of(constraints, [Tree([0, A, B], [-1, 0, 1])] * 3)
    assert is_row_of_a_batch == [True] * 9
    follow(constraints, [[A], [A, A], [A, A]])
    assert [constraints[0].take(A), constraints[1].take(A), constraints[1].take(A)] == [False] * 3
    assert is_row_of_a_batch == [True] * 11  # Only the accepted drafts' masks have been computed again.


class Panic(BaseException):
    pass


class PanickingMatcher:
    def compute_bitmask(self):
        raise Panic


def test_a_panic_fails_one_sequence():
    constraints = [constraint_of("a"), Constraint(PanickingMatcher, TOKENIZER.eos_token, ()), constraint_of("b")]
    first, panic, last = masks_of(constraints, [Tree.root(0)] * 3)
    assert (tokens_in(first[0]), type(panic), tokens_in(last[0])) == ([A], Panic, [B])
    follow(constraints, [[A], [A], [B]])
    assert [constraints[0].take(A), constraints[2].take(B)] == [True, True]
    with pytest.raises(Panic):
        constraints[1].take(A)


def first_tokens():
    return [tokens_in(masks[0]) for masks in masks_of([constraint_of("a"), constraint_of("b")], [Tree.root(0)] * 2)]


def test_a_batch_works_after_a_fork():
    assert first_tokens() == [[A], [B]]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(first_tokens).get(timeout=60) == [[A], [B]]
