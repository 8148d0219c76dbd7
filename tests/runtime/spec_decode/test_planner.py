"""The planner's choices, against given costs and given acceptance rates."""

import itertools
import math
import random

import numpy as np
import pytest

from autodeploy.runtime.gpu.buckets import row_buckets
from autodeploy.runtime.spec_decode.costs import StepCost
from autodeploy.runtime.spec_decode.planner import Planner
from autodeploy.runtime.spec_decode.recent_trees import hopeful_trees
from tests.runtime.spec_decode.machine import Machine
from tests.runtime.spec_decode.simulation import DEPTH, Drafter, FixedChain, Simulation, observe_chains
from tests.tiers import thorough

BUCKETS = row_buckets(512)
GPU = Machine(0.0025, knee=100, draft=0.0003, draft_knee=400, buckets=BUCKETS)
MACHINES = {
    "small drafter": Machine(),
    "large drafter": Machine(0.04, knee=6, draft=0.009, tile=2),
    "many cores": Machine(0.03, knee=30, draft=0.004, draft_knee=10, tile=6),
    "GPU": GPU,
    "GPU, large target": GPU._replace(step=0.007, knee=200, draft=0.0002),
}
DRAFTERS = {"good": Drafter(0.8), "modest": Drafter(0.55, modesty=3), "useless": Drafter(0.02, modesty=0.3)}


def table(*rows):
    width = max(map(len, rows))
    return np.array([[*row, *[0] * (width - len(row))] for row in rows], np.float32)


def taught(machine, batch_size=1, drafts=(), suffix_drafts=()):
    """A planner that has timed the machine, and has lately seen only chains with these probabilities."""
    planner = Planner(DEPTH if drafts else 0, machine.buckets)
    planner.machine = machine
    for rows in [300, 1, 3, 5, 8, 16, 24, 90] * 20:
        planner.observe_step(StepCost(rows, 0, rows, 0, [rows]))
        if drafts:
            observe_chains(planner, *table(drafts, suffix_drafts)[:, None])
    planner.set_load(batch_size)
    return planner


def readers(planner, num_unread, num_to_come):
    return planner.choose_readers(np.array(num_unread), np.array(num_to_come), np.zeros(len(num_unread), bool)).tolist()


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("batch_size", [1, 4, 16, 32])
@pytest.mark.parametrize(
    "name", ["large drafter", "GPU", *map(thorough, ["small drafter", "many cores", "GPU, large target"])]
)
def test_it_is_within_three_percent_of_the_best_fixed_setting(name, batch_size, drafter):
    machine, num_steps = MACHINES[name], 100 + 500 // batch_size

    def rate(planner):
        simulation = Simulation(planner, machine, DRAFTERS[drafter], batch_size)
        simulation.rate(100)
        return simulation.rate(num_steps)

    best = max(rate(FixedChain(depth)) for depth in (0, 1, 2, 3, 5, 8))
    assert rate(Planner(DEPTH, machine.buckets)) >= 0.97 * best


@pytest.mark.parametrize("seed", range(30))
def test_the_chosen_drafts_are_the_best_of_all_choices(seed):
    rng = random.Random(seed)
    probs = [sorted((rng.uniform(0.05, 1) for _ in range(rng.randint(0, 5))), reverse=True) for _ in range(3)]
    planner, room = taught(Machine(knee=rng.uniform(2, 12)), 3), rng.randint(0, 12)

    def profit(counts):
        tokens = sum(sum(drafts[:count]) for drafts, count in zip(probs, counts, strict=True))
        return tokens * planner.policy.token_seconds - planner._costs.target(3 + sum(counts))

    choices = [counts for counts in itertools.product(*(range(len(p) + 1) for p in probs)) if sum(counts) <= room]
    assert tuple(planner.choose_drafts(table(*probs), 3, room)) == max(choices, key=profit)


def test_free_rows_go_to_the_likeliest_drafts_of_any_sequence():
    planner, probs = taught(Machine(), 2), table([0.9, 0.5, 0.4, 0.1], [0.2, 0.1])
    assert planner.choose_drafts(probs, 2, 99).tolist() == [3, 0]
    assert planner.choose_drafts(table([0.99] * 20), 2, 99).tolist() == [20]
    assert taught(Machine(), 32).choose_drafts(probs, 32, 99).tolist() == [0, 0]


def test_a_bucket_whose_rows_are_free_is_filled():
    planner = taught(Machine(0.01, knee=16, buckets=BUCKETS))
    assert planner.choose_drafts(table([0.1] * 18), 1, 99).tolist() == [15]


def test_a_budget_fits_the_free_rows_and_the_spare_ones():
    planner = taught(GPU._replace(knee=200), 24, [0.7, 0.5, 0.3])
    assert planner.draft_budget(24, 24, 400) == 0  # Nobody is drafted for yet.
    assert readers(planner, [0] * 24, [100] * 24) == [True] * 24
    planner.set_load(24)
    assert [planner.draft_budget(24, 24, spare_rows) for spare_rows in (400, 50, 0)] == [3, 2, 0]
    assert planner.draft_budget(0, 300, 200) == 0


def test_drafting_shrinks_with_the_load_down_to_nothing():
    planners = [taught(Machine(), batch_size, [0.7, 0.49]) for batch_size in (1, 2, 16, 32)]
    assert [planner.policy.drafter_saving > 0 for planner in planners] == [True, True, False, False]
    assert planners[0].depth > planners[1].depth
    for planner in planners[2:]:
        assert not (planner.policy.drafts_pay or planner.may_draft)
        assert readers(planner, [0], [100]) == [False]


def test_a_tokens_price_is_that_of_the_best_choice():
    planner = taught(Machine(knee=30, draft=0.01), drafts=[0.6])
    assert planner.policy.token_seconds == pytest.approx(0.1, rel=0.05)
    assert readers(planner, [0], [100]) == [True]
    planner.set_load(1)
    assert planner.policy.token_seconds == pytest.approx((0.101 + 0.01) / 1.6, rel=0.05)
    assert planner.policy.drafter_saving == pytest.approx(0.1 - (0.101 + 0.01) / 1.6, rel=0.1)


@pytest.mark.parametrize(
    ("machine", "drafts", "suffix_drafts"),
    [(Machine(draft=0.1), [0.7], []), (Machine(), [0.01], []), (Machine(), [0.98] * 8, [0.97] * 8)],
    ids=["slow", "useless", "outdone by the suffixes"],
)
def test_a_drafter_that_does_not_pay_is_left_out(machine, drafts, suffix_drafts):
    assert taught(machine, 1, drafts, suffix_drafts).policy.drafter_saving == 0


def test_text_without_suffix_drafts_would_take_more_of_the_steps():
    trees = hopeful_trees()
    trees.suffix_probs[:8] = trees.accept_probs[:8]
    steps_without = 1 + trees.accept_probs[0].sum()
    assert (trees.without_drafter()[:, 0] > 0).mean() == pytest.approx(1 / (1 + steps_without), abs=0.05)


def test_a_head_that_reads_anyway_may_as_well_draft():
    machine = Machine(draft=0.02)
    planner = taught(machine, 1, [0.15])
    assert planner.policy.drafter_saving == 0
    for _ in range(50):
        planner._costs.observe(StepCost(1, machine.step, first_pass_seconds=machine.draft))
        planner.observe_step(StepCost(1, 0, 1))
    planner.set_load(1)
    assert planner.policy.drafter_saving > 0


def test_a_sequence_that_is_too_long_to_read_goes_without_the_drafter():
    assert readers(taught(Machine(), 1, [0.7, 0.49]), [0, 9000, 300], [1, 20, 100]) == [True, False, True]


def test_one_sequence_of_many_does_not_repay_a_whole_pass():
    planner = taught(GPU._replace(draft=0.001), 8, [0.7, 0.49])
    assert readers(planner, [0, *[10**6] * 7], [100] * 8) != [True] * 8
    assert not planner._is_drafting
    assert readers(planner, [*[0] * 7, 10**6], [100] * 8) == [*[True] * 7, False]


def test_a_drafter_that_claims_too_little_gains_as_much_as_a_frank_one():
    frank, modest = (Simulation(Planner(DEPTH), Machine(), Drafter(0.7, modesty), 1).rate(600) for modesty in (1, 4))
    assert modest == pytest.approx(frank, rel=0.03)


def test_a_gpus_depth_follows_the_load_and_seldom_changes():
    planner, depths = Planner(DEPTH, BUCKETS), []
    for batch_size in (1, 48):
        simulation = Simulation(planner, GPU._replace(draft=0.0001), Drafter(0.85), batch_size)
        simulation.rate(600)
        assert np.count_nonzero(np.diff(simulation.depths)) <= 2
        depths.append(planner.depth)
    assert depths[0] >= 6 and depths[1] <= 3


def test_it_recovers_when_the_drafter_the_machine_or_the_load_changes():
    planner = Planner(DEPTH)
    for machine, batch_size, rate, drafts in [
        (Machine(), 1, 0.01, False),
        (Machine(), 1, 0.7, True),
        (Machine(), 32, 0.7, False),
        (Machine(), 1, 0.7, True),
        (Machine(draft=0.1), 1, 0.7, False),
        (Machine(), 1, 0.7, True),
    ]:
        Simulation(planner, machine, Drafter(rate), batch_size).rate(1500 // batch_size)
        assert (planner.policy.drafter_saving > 0) == drafts


def test_a_stall_in_the_first_step_is_not_held_against_the_drafter(given_costs):
    planner = Planner(DEPTH)
    given_costs(planner, StepCost(1, 3, 1, 0.1, [1], 0.5))
    Simulation(planner, Machine(), Drafter(0.7), 1).rate(300)
    assert planner.policy.drafter_saving > 0
    assert planner.min_score < 2 * math.log(0.7) and planner.depth > 2
