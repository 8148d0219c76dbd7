"""The planner's choices, against given costs and given chances."""

import gc
import itertools
import math
import random

import numpy as np
import pytest

from autodeploy.core.step import Scored, Tree
from autodeploy.runtime.drafting.calibration import Bias, Calibration
from autodeploy.runtime.drafting.candidates import Candidate, merge, tree_of
from autodeploy.runtime.drafting.choices import Offers, choose_policy
from autodeploy.runtime.drafting.costs import CostModel, Curve
from autodeploy.runtime.drafting.outlook import Prospects, histogram, histograms
from autodeploy.runtime.drafting.planner import Load, Planner, Reader, Seconds
from tests.drafting.machine import Machine

GOOD = Prospects([histogram([0.7, 0.12])])


def choose_drafts(chances, verify, rate, rows, room):
    offers = Offers(chances, verify, rate, rows)
    return offers.counts(offers.best(room))


def chain(*chances, first=1):
    return Scored(Tree([0, *range(first, first + len(chances))], list(range(-1, len(chances)))), [1, *chances])


@pytest.mark.parametrize("seed", range(30))
def test_the_chosen_drafts_are_the_best_of_all_choices(seed):
    rng = random.Random(seed)
    chances = [sorted((rng.uniform(0.05, 1) for _ in range(rng.randint(0, 5))), reverse=True) for _ in range(3)]
    verify = Curve(np.arange(1, 21), np.cumsum([rng.choice([0.001, 0.01, 0.05]) for _ in range(20)]))
    rate, room = rng.uniform(5, 60), rng.randint(0, 12)

    def worth(counts):
        tokens = sum(sum(own[:count]) for own, count in zip(chances, counts, strict=True))
        return tokens - rate * verify(3 + sum(counts))

    choices = [counts for counts in itertools.product(*(range(len(c) + 1) for c in chances)) if sum(counts) <= room]
    assert tuple(choose_drafts(chances, verify, rate, 3, room)) == max(choices, key=worth)


def test_free_rows_go_to_the_likeliest_drafts_of_any_request():
    verify = Machine().costs().verify
    assert choose_drafts([[0.9, 0.5, 0.4, 0.1], [0.2, 0.1]], verify, 40, 2, 99) == [3, 0]
    assert choose_drafts([[0.9, 0.5, 0.4, 0.1], [0.2, 0.1]], verify, 40, 200, 99) == [1, 0]
    assert choose_drafts([[0.99] * 20], verify, 40, 1, 99) == [20]


def test_the_depth_falls_with_the_load_down_to_none():
    depths = [choose_policy(Machine().costs(), GOOD, requests, 8, 3).depth for requests in (1, 2, 4, 16, 32)]
    assert depths == sorted(depths, reverse=True)
    assert depths[0] >= 3
    assert depths[2] >= 1
    assert depths[3:] == [0, 0]


def test_the_rate_is_that_of_the_best_chain():
    machine, halves = Machine(knee=100, draft=0.01), Prospects([histogram([math.exp(-0.5)])])
    policy = choose_policy(machine.costs(), halves, 1, 1, 1)
    assert policy.rate == pytest.approx((1 + math.exp(-0.5)) / (0.101 + 0.01))
    assert policy.saving == pytest.approx(0.1 - 1 / policy.rate)


@pytest.mark.parametrize(
    ("machine", "prospects"),
    [
        (Machine(draft=0.1), GOOD),
        (Machine(), Prospects([histogram([0.01])])),
        (Machine(), GOOD._replace(suffixes_alone=histograms([[0.97**n for n in range(1, 20)]]))),
    ],
    ids=["slow", "useless", "outdone by the suffixes"],
)
def test_a_model_that_does_not_pay_is_left_out(machine, prospects):
    assert choose_policy(machine.costs(), prospects, 1, 8, 3).depth == 0


def test_a_burst_of_suffix_drafts_counts_for_less_than_a_steady_supply():
    def rate(trees, requests):
        return choose_policy(Machine().costs(), Prospects([], histograms(trees)), requests, 0, 0).rate

    assert rate([[1.0] * 4] * 6, 1) == pytest.approx(5 / 0.104)
    assert rate([[1.0] * 24, *[[]] * 5], 1) == pytest.approx(30 / (0.5 + 5 * 0.1))


def test_costs_are_learnt_through_drift_noise_and_hiccups():
    rng, model, machine, speed = random.Random(0), CostModel(6), Machine(knee=3), 1.0
    for step in range(600):
        rows, speed = rng.choice([1, 2, 3, 4, 6, 8]), speed * rng.lognormvariate(0, 0.03) * (2 if step == 300 else 1)
        hiccup = 10 if step % 50 == 7 else 1
        model.observe(rows, speed * hiccup * machine.verifying(rows) * rng.lognormvariate(0, 0.05), step)
    rows, curve = np.array([1, 2, 3, 4, 6, 8]), model.curve(600)
    assert curve(rows) / curve(1) == pytest.approx(machine.verifying(rows) / machine.verifying(1), rel=0.08)
    assert curve(1) == pytest.approx(speed * machine.step, rel=0.15)


def test_a_chance_becomes_the_rate_at_which_such_drafts_are_right():
    rng, calibration, truth = random.Random(0), Calibration(), {0.9: 0.6, 0.3: 0.45}
    for _ in range(1500):
        claimed = rng.choice(list(truth))
        [root, _] = merge(0, chain(claimed), None, calibration, Bias(), 0)
        root.follow([1 if rng.random() < truth[claimed] else 2])
    for claimed, rate in truth.items():
        assert calibration.of_model(claimed, 1, is_first=True).chance == pytest.approx(rate, abs=0.08)


def test_shared_prefixes_are_merged_and_agreement_counts():
    model = Scored(Tree([0, 1, 7, 2], [-1, 0, 0, 1]), [1, 0.5, 0.2, 0.5])
    suffix = Scored(Tree([0, 1, 2, 3, 8], [-1, 0, 1, 2, 0]), [1, 0.5, 0.5, 0.5, 0.1])
    nodes = merge(0, model, suffix, Calibration(), Bias(), 0)
    assert tree_of(nodes, 7, 10) == Tree([0, 1, 2, 3, 7, 8, 9, 6], [-1, 0, 1, 2, 0, 0, 0, 0])
    assert [node.chance for node in nodes[1:3]] == pytest.approx([0.75 / 1.05, 0.75 / 1.05 * 0.75])
    assert model.tree.joined(suffix.tree) == Tree([0, 1, 7, 2, 3, 8], [-1, 0, 0, 1, 3, 0])
    assert len(merge(0, model, suffix, Calibration(), Bias(), 0.6)) == 5


class World:
    """Requests whose drafter claims 70% for each token of a chain, and is right with the chance `truth`."""

    def __init__(self):
        self.planner, self.calibration, self.rng = Planner(8, 3), Calibration(), random.Random(0)

    def run(self, machine, requests, truth, steps):
        """The tokens a second."""
        planner, trees, unread, tokens, seconds = self.planner, [[]] * requests, [0] * requests, 0, 0
        planner.machine = machine
        for _ in range(steps):
            planner.revise(requests)
            chances = [[node.chance for node in nodes[1:]] for nodes in trees]
            counts = planner.drafts(chances, requests, 512, is_steady=True)
            depths = planner.depths({index: Reader(count % 200, 128) for index, count in enumerate(unread)})
            first, depths = 0, [min(depth, 1 + int(planner.min_score / math.log(0.7))) for depth in depths]
            for index, (nodes, count, depth) in enumerate(zip(trees, counts, depths, strict=True)):
                right = len(list(itertools.takewhile(lambda _: self.rng.random() < truth, range(8))))
                for root in nodes[:1]:
                    root.follow([*range(1, right + 1), -1])
                gained = 1 + min(right, count, len(nodes[1:]))
                tokens, unread[index] = tokens + gained, unread[index] + gained
                first, unread[index] = (first + unread[index] % 200, 0) if depth else (first, unread[index])
                trees[index] = merge(0, chain(*[0.7] * depth), None, self.calibration, Bias(), 0)
                planner.outlook.add(trees[index], with_model=depth > 0)
            later = [sum(depth > level for depth in depths) for level in range(1, max(depths))]
            planner.observe(load := Load(requests + sum(counts), first, later), None)
            seconds += sum(machine.seconds(load))
        return tokens / seconds


@pytest.mark.parametrize("machine", [Machine(), Machine(knee=2, draft=0.02), Machine(knee=40)])
@pytest.mark.parametrize("requests", [1, 4, 16])
@pytest.mark.parametrize("truth", [0.02, 0.7])
def test_it_keeps_up_with_the_best_fixed_length(machine, requests, truth):
    def rate(depth):
        tokens = sum(truth**level for level in range(depth + 1))
        drafting = machine.drafting(requests * tokens) + (depth - 1) * machine.drafting(requests) if depth else 0
        return requests * tokens / (machine.verifying(requests * (depth + 1)) + drafting)

    assert World().run(machine, requests, truth, 1600 // requests + 200) >= 0.95 * max(map(rate, range(9)))


def test_it_recovers_when_the_drafter_the_machine_or_the_load_changes():
    world = World()
    for machine, requests, truth, drafts in [
        (Machine(), 1, 0.01, False),
        (Machine(), 1, 0.7, True),
        (Machine(), 32, 0.7, False),
        (Machine(), 1, 0.7, True),
        (Machine(draft=0.2), 1, 0.7, False),
        (Machine(), 1, 0.7, True),
    ]:
        world.run(machine, requests, truth, 400 // requests + 20)
        assert (world.planner.policy.depth > 0) == drafts


def test_a_request_that_is_too_long_to_read_goes_without_the_model():
    world = World()
    world.run(Machine(), 1, 0.7, 100)
    depth = world.planner.policy.depth
    readers = {"read": Reader(0, 1), "long": Reader(9000, 20), "short": Reader(300, 100)}
    assert world.planner.depths(readers) == [depth, 0, depth] != [0] * 3


def test_a_stall_in_the_first_step_is_not_held_against_the_drafter(given_costs):
    world = World()
    given_costs(world.planner, Load(1, 1, [1]), Seconds(0.1, 0.5, 3))
    world.run(Machine(), 1, 0.7, 300)
    assert world.planner.policy.depth >= 3


def test_merged_trees_are_freed_without_the_garbage_collector():
    def alive():
        return sum(type(thing) is Candidate and thing.token >= 10**9 for thing in gc.get_objects())

    gc.disable()
    try:
        nodes = merge(0, chain(0.9, 0.8, first=10**9), None, Calibration(), Bias(), 0)
        assert alive() == 2
        del nodes
        assert alive() == 0
    finally:
        gc.enable()
