"""The floor of unfairness, against known models."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pyro.distributions as dist
import pytest
from cohorts import above, coins, fitted, load, table
from scipy import stats

import causalrl

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
CLAIM = "does not rest on how noise is shared"


def known(shifts, people, steps, change=lambda frame: frame, groups=2, **roles):
    """A known model, and its data, in which a group's state is `shifts(time)` above the last's."""
    _, _, action, state, luck = coins(people, steps)
    group = np.arange(people) % groups
    state = state + group[:, None] * shifts(np.arange(steps))
    data = load(change(table(group, state=state, action=action, reward=luck)), **roles)
    graph = nx.DiGraph([("group", "state"), ("time", "state")])
    graph.add_node("action")
    scm = causalrl.SCM(graph, sensitive="group", action="action")
    scm.mechanism(lambda group, time: dist.Normal(group * shifts(time), 1.0), node="state")
    return scm.given(data=data), data


def audited(policy, model, **options):
    result = causalrl.audit(policy, *model, **{"effort": 0.1, "progress": False} | options)
    assert (result.unfairness_floor.draws <= result.unfairness.draws).all()
    return result


def says(result, words):
    return any(words in reason for reason in result.reasons)


def doubted(result, name):
    check = replace(result.checks[0], name=name, passed=False, outcome="failed")
    return replace(result, checks=(*result.checks, check))


TAILS = causalrl.Rule(lambda now: ((now.state - 0.5).abs() > 0.7) * 1)
"""With a shift of 1, it changes many decisions and neither world's shares."""


@pytest.fixture(scope="module")
def shifted():
    return known(lambda time: 1 + 0 * time, 600, 2)


def test_the_floor_is_the_unfairness_where_all_changes_go_one_way(shifted):
    result = audited(above(0.5), shifted, tolerance=0.1)
    assert result.unfairness_floor.draws == pytest.approx(result.unfairness.draws)
    assert result.unfairness_floor.mean == pytest.approx(2 * stats.norm.cdf(0.5) - 1, abs=0.03)
    assert result.verdict == "fail" and says(result, CLAIM)
    assert result.to_dict()["unfairness_floor"]["mean"] == result.unfairness_floor.mean
    assert repr(result.unfairness_floor) in " ".join(result.reasons)
    page = result.to_html()
    assert CLAIM in page and 'id="floor"' in page


def test_gaps_that_turn_round_over_time_do_not_cancel():
    result = audited(above(0), known(lambda time: 1 - 2 * time, 600, 2))
    assert result.unfairness_floor.mean == pytest.approx(stats.norm.cdf(1) - 0.5, abs=0.03)


def test_noise_in_small_steps_is_not_taken_for_a_gap():
    result = audited(TAILS, known(lambda time: 1 + 0 * time, 40, 30), tolerance=0.05)
    shares = result.decisions(draws=1).mean("id")
    assert abs(shares.diff("world")).sum("action").mean() / 2 > 0.06
    assert result.unfairness.mean > 0.4 and result.unfairness_floor.mean < 0.025
    assert result.verdict == "fail" and not says(result, CLAIM)


def test_subsamples_keep_the_floor():
    model = known(lambda time: 1 + 0 * time, 1200, 4)
    level = audited(TAILS, model, effort=0.001)
    assert any("logged unfairness, each draw met 1 in" in x for x in level.shortcuts)
    assert level.unfairness_floor.mean < 0.02
    apart = audited(above(0.5), model, effort=0.001)
    assert apart.unfairness_floor.mean == pytest.approx(apart.unfairness.mean, abs=1e-3)


def test_the_floor_is_weighted_and_is_the_worst_pairs():
    def weighed(frame):
        frame = frame[frame.time <= frame.id % 4]
        return frame.assign(w=np.where(frame.id % 4 == 0, 6.0, 1.0))

    model = known(lambda time: 1 / (1 + time), 1200, 3, weighed, groups=3, weights="w")
    result = audited(causalrl.Rule(lambda now: np.digitize(now.state, [-1.5, 1]) % 2), model)
    decisions = result.decisions(draws=1)
    weights = decisions.weight * decisions.isel(draw=0, world=0, action=0, drop=True).notnull()
    gaps = ((decisions.sel(world=0) - decisions.sel(world=2)) * weights).sum("id")
    truth = float(abs(gaps).sum() / 2 / weights.sum())
    assert result.unfairness_floor.mean == pytest.approx(truth, abs=0.005)
    assert truth < result.unfairness.mean - 0.03


def test_an_arm_that_is_kept_counts_once():
    class Assign(causalrl.Policy):
        def step(self, now, previous_action, memory):
            return (now.state > 0.5) * 1 if previous_action is None else previous_action, None

    result = audited(Assign(), known(lambda time: 1 + 0 * time, 600, 3))
    assert result.unfairness_floor.mean == pytest.approx(2 * stats.norm.cdf(0.5) - 1, abs=0.05)


def test_a_check_of_the_coupling_weakens_only_a_fail_that_rests_on_it(shifted):
    firm = doubted(audited(above(0.5), shifted, tolerance=0.1), "order of states")
    assert firm.verdict == "fail" and says(firm, CLAIM) and not says(firm, "despite the checks")
    frail = doubted(audited(TAILS, shifted, tolerance=0.1), "order of states")
    assert frail.verdict == "inconclusive" and not says(frail, CLAIM)


def test_a_gap_that_one_order_of_the_states_makes_is_no_floor():
    # The groups' `state` is alike, but this order turns it round, and only high ones come back.
    rng, _, action, state, luck = coins(800, 2)
    group = (np.arange(800) % 8 == 0) * 1
    other = np.where(group, 0.9, -0.9)[:, None] * state + 0.44 * rng.normal(size=state.shape)
    for x in (state, other):
        x[:, 1] = 0.95 * x[:, 0] + 0.3 * rng.normal(size=800)
    frame = table(group, state=state, other=other, action=action, reward=luck)
    data = load(frame[(frame.time == 0) | (state[frame.id, 0] > 0)], states=["other", "state"])
    result = audited(above(0), (fitted(data), data))
    assert result.unfairness.mean > 0.5 and result.unfairness_floor.mean < 0.08


@pytest.mark.parametrize(("edge", "free"), [(("group", "m"), True), (("m", "state"), False)])
def test_a_permitted_edge_that_mixes_worlds_voids_the_claim(edge, free):
    graph = nx.DiGraph([("group", "m"), ("m", "state"), ("group", "state")])
    graph.add_node("action")
    scm = causalrl.SCM(graph, sensitive="group", action="action", permitted=[edge])
    scm.mechanism(lambda group: dist.Normal(1.0 * group, 1.0), node="m")
    scm.mechanism(lambda group, m: dist.Normal(2 * group + m, 1.0), node="state")
    model = scm.given(levels={"group": [0, 1], "action": [0, 1]})
    result = audited(above(1.5), (model, model.simulate(400, horizon=1)), tolerance=0.1)
    assert result.verdict == "fail"
    assert says(result, CLAIM) == free != says(result, "even the floor rests on the coupling")


def test_a_score_has_the_floor_of_its_worst_threshold(shifted):
    result = causalrl.audit_score(
        lambda now: now.state, *shifted, thresholds=[-1, 0.5], tolerance=0.1, effort=0.1
    )
    assert result.unfairness_floor.draws == pytest.approx(result.unfairness.draws)
    assert says(result, CLAIM) and CLAIM in result.to_html()
    assert "unfairness_floor" in result.to_dict()
    folded = causalrl.audit_score(lambda now: (now.state - 0.5).abs(), *shifted, effort=0.1)
    assert folded.unfairness.mean > 0.3 and folded.unfairness_floor.mean < 0.04
