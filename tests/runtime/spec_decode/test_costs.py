"""The learning of what passes cost."""

import numpy as np
import pytest

from autodeploy.runtime.spec_decode.costs import Costs, StepCost
from tests.runtime.spec_decode.machine import Machine
from tests.runtime.spec_decode.simulation import NoisyMachine


def learnt(machine, row_counts):
    costs = Costs()
    for rows in row_counts:
        costs.observe(machine.timed(StepCost(rows, 0, rows)))
    return costs


@pytest.mark.parametrize("knee", [2, 6, 24])
def test_prefill_and_plain_decoding_give_a_rough_curve(knee):
    machine = Machine(knee=knee)
    costs = learnt(machine, [200, 1, 1, 1] * 3)
    for rows in (1, 3, 8, 30, 5000):
        assert costs.target(rows) == pytest.approx(machine.verifying(rows), rel=0.5)


def test_stairs_are_learnt_through_drift_noise_and_stalls():
    machine, rows = Machine(knee=4, tile=4), np.arange(1, 10)
    costs = learnt(NoisyMachine(machine), np.random.default_rng(0).choice(rows, 600).tolist())
    true = np.array([machine.verifying(count) for count in rows])
    assert costs.target(rows) / costs.target(1) == pytest.approx(true / true[0], rel=0.12)


def test_rows_are_dear_in_a_large_batch_although_prefills_are_cheaper():
    costs = Costs()
    for rows, row_seconds in [(512, 0.008), *[(32, 0.01)] * 10] * 5:
        costs.observe(StepCost(rows, rows * row_seconds))
    assert costs.target_row(32) == pytest.approx(0.01, rel=0.3)


def test_an_idle_drafter_follows_the_machines_speed():
    costs = learnt(Machine(), [1, 2, 3] * 30)
    for _ in range(60):
        costs.observe(StepCost(1, 0.15))
    assert costs.first_pass(1) == pytest.approx(1.5 * Machine().draft, rel=0.05)


def test_one_stall_changes_little():
    costs = learnt(Machine(knee=30), [200, 1, 2, 3, 4] * 10)
    before = costs.target(7)
    costs.observe(StepCost(7, 10))
    assert costs.target(7) == pytest.approx(before, rel=0.03)


def test_a_row_count_that_looked_dear_and_was_avoided_is_forgiven():
    costs = Costs()
    for rows in [200, *range(1, 10)] * 20:
        costs.observe(StepCost(rows, Machine(knee=30).verifying(rows) * (1.15 if rows > 6 else 1)))
    excess = costs.target(7) / costs.target(6) - 1
    for rows in [200, *range(1, 7)] * 200:
        costs.observe(StepCost(rows, Machine(knee=30).verifying(rows)))
    assert costs.target(7) / costs.target(6) - 1 < excess / 2
