"""The planner's choices, against given costs and given acceptance rates."""

import gc
import itertools
import math
import random
from collections import Counter

import pytest

from autodeploy.core.step import ScoredTree, Tree
from autodeploy.runtime.spec_decode.acceptance import AcceptanceStats, Candidate, merge, tree_of
from autodeploy.runtime.spec_decode.costs import CostModel
from autodeploy.runtime.spec_decode.planner import Planner, Reader
from autodeploy.runtime.spec_decode.step_timer import StepCost
from tests.runtime.spec_decode.machine import Machine


def chain(*probs, first=1):
    return ScoredTree(Tree([0, *range(first, first + len(probs))], list(range(-1, len(probs)))), [1, *probs])


def taught(machine, batch_size=1, model=None, suffix=None):
    """A planner that has timed the machine, and has lately seen only these drafts."""
    planner = Planner(model is not None)
    planner.machine = machine
    for rows in [100, 1, 3, 5, 8] * 20:
        planner.observe_step(StepCost(rows, 0, rows, 0, [rows]))
    for _ in range(32):
        fed_nodes = dict.fromkeys(range(len(model.probs) - 1), 1) if model else {}
        planner.observe_tree(merge(0, model, suffix, planner.acceptance), fed_nodes)
    planner.set_load(batch_size)
    return planner


@pytest.mark.parametrize("seed", range(30))
def test_the_chosen_drafts_are_the_best_of_all_choices(seed):
    rng = random.Random(seed)
    probs = [sorted((rng.uniform(0.05, 1) for _ in range(rng.randint(0, 5))), reverse=True) for _ in range(3)]
    planner, room = taught(Machine(knee=rng.uniform(2, 12)), 3), rng.randint(0, 12)

    def profit(counts):
        tokens = sum(sum(drafts[:count]) for drafts, count in zip(probs, counts, strict=True))
        return tokens * planner.policy.token_seconds - planner._target_cost.seconds(3 + sum(counts))

    choices = [counts for counts in itertools.product(*(range(len(p) + 1) for p in probs)) if sum(counts) <= room]
    assert tuple(planner.choose_drafts(probs, 3, room)) == max(choices, key=profit)


def test_free_rows_go_to_the_likeliest_drafts_of_any_sequence():
    planner, probs = taught(Machine(), 2), [[0.9, 0.5, 0.4, 0.1], [0.2, 0.1]]
    assert planner.choose_drafts(probs, 2, 99) == [3, 0]
    assert planner.choose_drafts([[0.99] * 20], 2, 99) == [20]
    assert taught(Machine(), 32).choose_drafts(probs, 32, 99) == [0, 0]


def test_drafting_shrinks_with_the_load_down_to_nothing():
    planners = [taught(Machine(), batch_size, chain(0.7, 0.7)) for batch_size in (1, 2, 16, 32)]
    assert [planner.policy.drafter_saving > 0 for planner in planners] == [True, True, False, False]
    assert planners[0].min_score < planners[1].min_score
    for planner in planners[2:]:
        assert not planner.policy.drafts_pay
        assert planner.choose_readers(["any"], lambda _: 1 / 0) == []


def test_a_tokens_price_is_that_of_the_best_choice():
    policy = taught(Machine(knee=100, draft=0.01), model=chain(0.6)).policy
    assert policy.token_seconds == pytest.approx((0.101 + 0.01) / 1.6, rel=0.05)
    assert policy.drafter_saving == pytest.approx(0.1 - (0.101 + 0.01) / 1.6, rel=0.1)


@pytest.mark.parametrize(
    ("machine", "model", "suffix"),
    [
        (Machine(draft=0.1), chain(0.7), None),
        (Machine(), chain(0.01), None),
        (Machine(), chain(0.7, 0.7), chain(*[0.97] * 19)),
    ],
    ids=["slow", "useless", "outdone by the suffixes"],
)
def test_a_drafter_that_does_not_pay_is_left_out(machine, model, suffix):
    assert taught(machine, 1, model, suffix).policy.drafter_saving == 0


def test_costs_are_learnt_through_drift_noise_and_stalls():
    rng, model, speed = random.Random(0), CostModel(12), 1.0

    def true_seconds(rows):
        return (0.1**5 + (rows * 0.1 / 3) ** 5) ** (1 / 5)

    for step in range(600):
        rows = rng.choice([1, 2, 3, 4, 6, 8])
        speed *= rng.lognormvariate(0, 0.01) * (2 if step == 300 else 1)
        stall = 10 if step % 50 == 7 else 1
        model.observe(rows, speed * stall * true_seconds(rows) * rng.lognormvariate(0, 0.05))
    for rows in (1, 3, 8):
        assert model.seconds(rows) == pytest.approx(speed * true_seconds(rows), rel=0.08)


def test_a_claim_is_corrected_to_the_acceptance_rate_of_such_drafts():
    rng, stats, truth = random.Random(0), AcceptanceStats(), {0.9: 0.6, 0.3: 0.45}
    for _ in range(1500):
        claimed = rng.choice(list(truth))
        [root, _] = merge(0, chain(claimed), None, stats)
        root.learn([1 if rng.random() < truth[claimed] else 2])
    for claimed, rate in truth.items():
        assert merge(0, chain(claimed), None, stats)[1].accept_prob == pytest.approx(rate, abs=0.08)


def test_shared_prefixes_are_merged_and_agreement_counts():
    model = ScoredTree(Tree([0, 1, 7, 2], [-1, 0, 0, 1]), [1, 0.5, 0.2, 0.5])
    suffix = ScoredTree(Tree([0, 1, 2, 3, 8], [-1, 0, 1, 2, 0]), [1, 0.5, 0.5, 0.5, 0.1])
    nodes = merge(0, model, suffix, AcceptanceStats())
    assert tree_of(nodes) == Tree([0, 1, 2, 3, 7, 8], [-1, 0, 1, 2, 0, 0])
    assert [node.accept_prob for node in nodes[1:3]] == pytest.approx([0.75 / 1.05, 0.75 / 1.05 * 0.75])
    assert model.tree.joined(suffix.tree) == Tree([0, 1, 7, 2, 3, 8], [-1, 0, 0, 1, 3, 0])
    assert len(merge(0, chain(0.3, 0.3, 0.9), None, AcceptanceStats())) == 3


class World:
    """Sequences whose drafter claims 70% for each token of a chain, and is right with the probability `truth`."""

    def __init__(self):
        self.planner, self.rng = Planner(True), random.Random(0)

    def run(self, machine, batch_size, truth, steps):
        """The tokens a second."""
        planner, trees, unread, tokens, seconds = self.planner, [[]] * batch_size, [0] * batch_size, 0, 0
        planner.machine = machine
        for step in range(steps):
            if step % (100 // batch_size) == 0:  # A sequence has ended, and another is prefilled.
                planner.observe_step(StepCost(200, 0))
            planner.set_load(batch_size)
            counts = planner.choose_drafts(
                [[node.accept_prob for node in nodes[1:]] for nodes in trees], batch_size, 512
            )
            readers = planner.choose_readers(range(batch_size), lambda index: Reader(unread[index] % 200, 128))
            depth, first_rows, fed_nodes = min(8, 1 + int(min(planner.min_score, 0) / math.log(0.7))), 0, Counter()
            for index, (nodes, count) in enumerate(zip(trees, counts, strict=True)):
                right = len(list(itertools.takewhile(lambda _: self.rng.random() < truth, range(8))))
                gained = 1 + min(right, count)
                if nodes:
                    nodes[0].learn([*range(1, right + 1), -1][:gained])
                tokens, unread[index], trees[index] = tokens + gained, unread[index] + gained, []
                if index in readers:
                    first_rows, unread[index] = first_rows + unread[index] % 200, 0
                    trees[index] = merge(0, chain(*[0.7] * depth), None, planner.acceptance)
                    planner.observe_tree(trees[index], Counter(range(depth)))
                    fed_nodes.update(range(1, depth))
            cost = machine.timed(StepCost(batch_size + sum(counts), 0, first_rows, 0, list(fed_nodes.values())))
            planner.observe_step(cost)
            seconds += cost.target_seconds + cost.first_pass_seconds + cost.later_pass_seconds
        return tokens / seconds


@pytest.mark.parametrize("machine", [Machine(), Machine(knee=2, draft=0.02), Machine(knee=40)])
@pytest.mark.parametrize("batch_size", [1, 4, 16])
@pytest.mark.parametrize("truth", [0.02, 0.7])
def test_it_keeps_up_with_the_best_fixed_length(machine, batch_size, truth):
    def rate(depth):
        tokens = sum(truth**level for level in range(depth + 1))
        drafting = machine.drafting(batch_size * tokens) + (depth - 1) * machine.drafting(batch_size) if depth else 0
        return batch_size * tokens / (machine.verifying(batch_size * (depth + 1)) + drafting)

    assert World().run(machine, batch_size, truth, 1600 // batch_size + 200) >= 0.95 * max(map(rate, range(9)))


def test_it_recovers_when_the_drafter_the_machine_or_the_load_changes():
    world = World()
    for machine, batch_size, truth, drafts in [
        (Machine(), 1, 0.01, False),
        (Machine(), 1, 0.7, True),
        (Machine(), 32, 0.7, False),
        (Machine(), 1, 0.7, True),
        (Machine(draft=0.2), 1, 0.7, False),
        (Machine(), 1, 0.7, True),
    ]:
        world.run(machine, batch_size, truth, 400 // batch_size + 20)
        assert (world.planner.policy.drafter_saving > 0) == drafts


def test_a_sequence_that_is_too_long_to_read_goes_without_the_drafter():
    readers = {"read": Reader(0, 1), "long": Reader(9000, 20), "short": Reader(300, 100)}
    assert taught(Machine(), 1, chain(0.7, 0.7)).choose_readers(list(readers), readers.get) == ["read", "short"]


def test_a_stall_in_the_first_step_is_not_held_against_the_drafter(given_costs):
    world = World()
    given_costs(world.planner, StepCost(1, 3, 1, 0.1, [1], 0.5))
    world.run(Machine(), 1, 0.7, 300)
    assert world.planner.policy.drafter_saving > 0
    assert world.planner.min_score < 2 * math.log(0.7)


def test_merged_trees_are_freed_without_the_garbage_collector():
    def alive():
        return sum(type(thing) is Candidate and thing.token >= 10**9 for thing in gc.get_objects())

    gc.disable()
    try:
        nodes = merge(0, chain(0.9, 0.8, first=10**9), None, AcceptanceStats())
        assert alive() == 2
        del nodes
        assert alive() == 0
    finally:
        gc.enable()
