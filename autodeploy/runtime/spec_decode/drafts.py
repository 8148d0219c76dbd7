"""Each sequence's next tree, which native code makes from the drafter's proposal and the suffix index."""

from typing import NamedTuple

import numpy as np

from autodeploy.core.speculative import DecodingConfig
from autodeploy.core.step import Proposal, Tree
from autodeploy.core.tree import MAX_DEPTH
from autodeploy.kernels.native import HostFunction, address_of, packed
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.request import Sequence
from autodeploy.runtime.row import DRAFT, MAX_NODES
from autodeploy.runtime.spec_decode.acceptance import AcceptanceStats
from autodeploy.runtime.spec_decode.drafter_scheduler import NAMED_RULE_DEPTH
from autodeploy.runtime.spec_decode.suffixes import match_lengths

_renew_drafts = HostFunction("renew_drafts")
_describe_candidates = HostFunction("describe_candidates")


class _Settings(NamedTuple):
    is_planned: bool
    has_drafter: bool
    exact_depth: int = 0  # Of suffix drafts, as are the rest.
    named_rule_depth: int = 0
    most_suffix_drafts: int = 0  # 0 for as many as they may be deep.
    shortest_match: int = 0
    longest_match: int = 0


class Findings(NamedTuple):
    """Sums over a step's sequences."""

    num_trees: float = 0  # The drafter's last trees that the monitor counts,
    num_right: float = 0  # and those whose first draft was right.
    num_not_finite: float = 0
    num_looked: float = 0  # For drafts to offer to the planner,
    num_with_drafts: float = 0  # and those of them that it has something to learn from.
    expected_tokens: float = 0  # What the next step should give with the drafter's trees alone,
    suffix_gain: float = 0  # and what the suffix drafts should add.


class Candidates(NamedTuple):
    """Some sequences' drafts, likeliest first, as `Planner.observe_trees` takes them."""

    accept_probs: np.ndarray
    suffix_probs: np.ndarray
    depths: np.ndarray
    from_drafter: np.ndarray
    fed_nodes: np.ndarray


def no_candidates(num_sequences: int, width: int = 1) -> Candidates:
    probs = np.zeros((2, num_sequences, width), np.float32)
    marks = np.zeros((2, num_sequences, width), np.int64)
    return Candidates(probs[0], probs[1], marks[0], marks[1], np.zeros((num_sequences, MAX_DEPTH), np.int64))


def candidates_of(batch: Batch, places: np.ndarray) -> Candidates:
    candidates = no_candidates(len(places), max(1, *batch.num_offers.tolist()))
    _describe_candidates(batch.packed, places, *candidates)
    return candidates


def fix_tree(sequence: Sequence, tree: Tree) -> np.ndarray:
    """For runs without an engine: has the next step verify this tree. Keep the array that it returns until then."""
    nodes = np.zeros(len(tree.tokens), DRAFT)
    nodes["token"], nodes["parent"] = tree
    sequence.row.drafts = address_of(nodes.view(np.uint8))
    sequence.row.num_candidates = sequence.row.num_fixed = len(nodes)
    return nodes


class Drafts:
    """A fixed tree has the drafter's nodes, then those that only the suffix index has. A planned one has the likeliest
    first. Either way, a step verifies the leading nodes.

    `drafter_depth` is that of the drafter's tree, or 0 without one.
    """

    def __init__(self, config: DecodingConfig, drafter_depth: int, acceptance: AcceptanceStats) -> None:
        settings = _Settings(config.is_automatic, drafter_depth > 0)
        if suffixes := config.suffixes:
            depth = suffixes.max_draft_len or config.max_draft_len or (0 if config.is_automatic else drafter_depth)
            sizes = depth or MAX_DEPTH, depth or NAMED_RULE_DEPTH, suffixes.max_total_draft_tokens or 0
            settings = _Settings(*settings[:2], *sizes, *match_lengths(suffixes))
        self._settings = np.array([settings], np.int64)
        self._acceptance = acceptance
        self._findings = np.empty((1, len(Findings._fields)), np.float32)
        self._tables = packed(self._settings, acceptance.tallies, acceptance.bins, self._findings)
        self._nodes: dict[Sequence, np.ndarray] = {}

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._nodes

    def add(self, sequence: Sequence) -> None:
        nodes = self._nodes[sequence] = np.empty(MAX_NODES, DRAFT)
        sequence.row.drafts = address_of(nodes.view(np.uint8))
        sequence.row.first_draft = -1

    def forget(self, sequence: Sequence) -> None:
        row = sequence.row
        row.drafts = row.num_candidates = row.num_offers = row.num_fixed = row.fixed_depth = 0
        self._nodes.pop(sequence, None)

    def renew(self, batch: Batch, proposal: Proposal | None, max_depth: int, probe: int | None) -> Findings:
        """Learns from each sequence's new tokens, and gives it its next tree.

        With a `probe`, suffix drafts are looked up only at that place, and where they are likely to pay.
        """
        trees = proposal[:3] if proposal else (None,) * 3
        _renew_drafts(batch.packed, *trees, self._tables, max_depth, probe is None, probe)
        return Findings._make(*self._findings.tolist())

    def nodes(self, sequence: Sequence) -> np.ndarray:
        return self._nodes[sequence][: sequence.row.num_candidates]

    def tree(self, sequence: Sequence) -> Tree:
        nodes = self.nodes(sequence)
        return Tree(nodes["token"].tolist(), nodes["parent"].tolist())

    def put_first(self, sequence: Sequence, kept: list[int]) -> None:
        """Makes these nodes the leading ones. They must rise, and include their parents."""
        nodes = self.nodes(sequence)
        order = [*kept, *sorted(set(range(len(nodes))) - set(kept))]
        nodes[:] = nodes[order]
        nodes["parent"][1:] = np.argsort(order)[nodes["parent"][1:]]

    def sources(self, sequence: Sequence, verified: Tree) -> list[dict[str, float]]:
        """The probability that each source gave each node of a tree that was drawn from the sequence's drafts."""
        nodes = self.nodes(sequence)
        node_of = {pair: node for node, pair in enumerate(zip(*self.tree(sequence), strict=True)) if node}
        places = [0]
        for token, parent in zip(verified.tokens[1:], verified.parents[1:], strict=True):
            places.append(node_of.get((token, places[parent]), -1))
        probs = {"drafter": nodes["model_prob"].tolist(), "suffix": nodes["suffix_prob"].tolist()}
        return [{name: of[place] for name, of in probs.items() if place > 0 and of[place] >= 0} for place in places]
