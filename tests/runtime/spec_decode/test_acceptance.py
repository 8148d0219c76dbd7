"""The merging of drafts, and the calibration of their probabilities."""

import random

import numpy as np
import pytest

from autodeploy import DraftTargetDecodingConfig, SamplingParams
from autodeploy.core.step import Proposal, Tree
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.request import Request, Sequence
from autodeploy.runtime.spec_decode.acceptance import AcceptanceStats
from autodeploy.runtime.spec_decode.drafts import Drafts, candidates_of
from autodeploy.runtime.spec_decode.suffixes import SuffixIndexes


class Drafting:
    """One sequence, for which a test plays the drafter and the target."""

    def __init__(self, prompt, **options):
        config = DraftTargetDecodingConfig(speculative_model="unused", **options)
        self.sequence = Sequence(Request(prompt, SamplingParams(), 10**4, {}, 0, id))
        self.sequence.start()
        self.drafts = Drafts(config, 8, AcceptanceStats())
        self.drafts.add(self.sequence)
        if config.suffixes:
            self._indexes = SuffixIndexes(config.suffixes)
            self._indexes.add(self.sequence)

    def step(self, token, drafts, parents, path_probs):
        """Returns the sequence's next nodes."""
        self.sequence.extend([token])
        self.batch = Batch.open([self.sequence])
        self.batch.num_new = self.batch.draft_depth = 1
        scores = np.log(np.array([[1, *path_probs]], np.float32))
        self.drafts.renew(
            self.batch, Proposal(np.array([[token, *drafts]]), np.array([[-1, *parents]]), scores, None), 32, None
        )
        return self.drafts.nodes(self.sequence)


def test_a_claim_is_corrected_to_the_acceptance_rate_of_such_drafts():
    rng, drafting, truth = random.Random(0), Drafting([0], suffix_drafts=False), {0.9: 0.6, 0.3: 0.45}
    token, estimates = 0, {claimed: [] for claimed in truth}
    for _ in range(1500):
        claimed = rng.choice(list(truth))
        estimates[claimed].append(drafting.step(token, [1], [0], [claimed])["accept_prob"][1])
        token = 1 if rng.random() < truth[claimed] else 2
    assert [found[0] for found in estimates.values()] == pytest.approx(list(truth))
    assert [np.mean(found[-300:]) for found in estimates.values()] == pytest.approx(list(truth.values()), abs=0.05)


# The text offers 1, 2 and 3 after 9, with chances of 1/4, 2/5 and 1/2. The drafter offers 1, 7, and 2 after 1.
STEP = 9, [1, 7, 2], [0, 0, 1], [0.5, 0.2, 0.25]


def test_shared_prefixes_are_merged_and_agreement_counts():
    drafting = Drafting([9, 1, 2, 3, 8], suffix_drafts={"max_draft_len": 3})
    nodes = drafting.step(*STEP)
    assert drafting.drafts.tree(drafting.sequence) == Tree([9, 1, 2, 3, 7], [-1, 0, 1, 2, 0])
    assert nodes["accept_prob"][1:].tolist() == pytest.approx([0.625, 0.625 * 0.7, 0.625 * 0.7 * 0.5, 0.2])
    candidates = candidates_of(drafting.batch, np.array([0]))
    assert candidates.suffix_probs[0].tolist() == pytest.approx([0.25, 0.1, 0.05, 0])
    assert (candidates.depths.tolist(), candidates.from_drafter.tolist()) == ([[1, 2, 3, 1]], [[1, 1, 0, 1]])
    assert candidates.fed_nodes[0, :3].tolist() == [1, 1, 0]


def test_a_fixed_tree_keeps_the_drafters_order():
    drafting = Drafting([9, 1, 2, 3, 8], max_draft_len=3, suffix_drafts=True)
    drafting.step(*STEP)
    assert drafting.drafts.tree(drafting.sequence) == Tree([9, 1, 7, 2, 3], [-1, 0, 0, 1, 3])
