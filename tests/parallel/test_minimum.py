from itertools import product

import pytest

from iosim import Problem
from iosim.bound import link_attacks
from iosim.parallel.layouts import candidates, why_invalid
from iosim.parallel.minimum import minimum_link_bytes, minimum_link_elements
from iosim.parallel.steps import link_bytes, steps_of


def test_no_seeded_schedule_is_below_it_and_some_meet_it():
    attempts = list(link_attacks.link_attacks(10_000, 0))
    assert sum(len(attempt.counts) for attempt in attempts) == 10_000
    assert sum(attempt.violations for attempt in attempts) == 0
    assert sum(attempt.least == attempt.bound.elements for attempt in attempts) >= 5


def test_an_attacks_row_holds_all_that_its_bound_follows_from():
    rows = [attempt.to_dict() for attempt in link_attacks.link_attacks(2_000, 0)]
    assert any(row["heads"] > row["kv_heads"] > 1 for row in rows)
    for row in rows:
        shape = {key: row[key] for key in ("n", "n_kv", "d", "heads", "kv_heads", "causal")}
        problem = Problem(**shape, window=row["window"])
        assert minimum_link_elements(problem, row["sms"]) == row["lower_bound"]


def test_one_element_more_fails(monkeypatch):
    def inflated(problem, gpus):
        true = minimum_link_elements(problem, gpus)
        return true + bool(true)

    monkeypatch.setattr(link_attacks, "minimum_link_elements", inflated)
    assert sum(attempt.violations for attempt in link_attacks.link_attacks(2_000, 0)) > 0


def test_its_values_by_hand():
    n, d = 2**16, 128
    assert minimum_link_elements(Problem(n, d), 1) == 0
    assert minimum_link_elements(Problem(n, d), 16) == 4 * n * d * (4 - 1)  # a 4 x 4 grid
    assert minimum_link_elements(Problem(n, d, heads=32, kv_heads=1), 8) == 2 * n * d * 7  # a ring
    # In each head, seven GPUs do their own squares, and one grows its square to do the rest.
    grown = 4 * n * d * ((1 - 7 / 64) ** 0.5 - 1 / 8)
    assert minimum_link_elements(Problem(n, d, heads=64), 8) == pytest.approx(64 * grown, 1e-6)
    assert minimum_link_elements(Problem(1, d, n_kv=n, heads=32), 8) == 7 * 32 * 2 * d
    assert minimum_link_elements(Problem(n, d, window=64), 8) == 0


HEADS = ((1, 1), (8, 8), (12, 12), (32, 32), (28, 4), (32, 8), (64, 8), (64, 1), (128, 128))


@pytest.mark.parametrize("pass_", ["forward", "backward", "both"])
def test_without_a_mask_the_fewest_bytes_are_within_three_times_of_it(pass_):
    ratios = []
    for gpus, (heads, kv_heads), batch in product((2, 8, 64, 1024), HEADS, (1, 16)):
        if pass_ == "forward" or heads.bit_count() == 1:
            problem = Problem(2**20, 128, heads=heads, kv_heads=kv_heads, batch=batch, pass_=pass_)
            layouts = (each for each in candidates(problem, gpus) if not each.kind.circulates)
            valid = (each for each in layouts if not why_invalid(problem, each))
            fewest = min(link_bytes(steps_of(problem, each)) for each in valid)
            ratios.append(fewest / minimum_link_bytes(problem, gpus))
    assert min(ratios) >= 1 and max(ratios) <= 3
