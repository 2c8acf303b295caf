"""One conformance test for every kind of policy."""

import json

import numpy as np
import pandas as pd
import pytest
from cohorts import load
from sklearn.linear_model import Ridge

import causalrl
from causalrl.interop import d3rlpy, pycfrl

ACTIONS = ["rest", "treat"]


class Smoothed(causalrl.Preprocessor):
    def step(self, now, previous_action, memory):
        mean = now.state.fillna(0).to_numpy() + (0 if memory is None else memory["mean"] / 2)
        return mean, {"mean": mean}


class Wrapper(causalrl.Policy):
    def __init__(self, inner, schema):
        self.inner, self.schema = inner, schema

    def step(self, now, previous_action, memory):
        return self.inner.step(now, previous_action, memory)


class Agent:
    def act(self, z, xt, xtm1=None, atm1=None, uat=None):
        return (xt[:, 0] > (0 if xtm1 is None else xtm1[:, 0])) * 1


def from_d3rlpy(data, posterior):
    from d3rlpy.algos import DQNConfig

    algorithm = DQNConfig().create()
    algorithm.build_with_dataset(d3rlpy.to_dataset(data, posterior))
    return d3rlpy.to_policy(algorithm, data, posterior)


def reloaded(data, posterior, folder):
    causalrl.fqi(data, posterior).save(folder / "policy")
    return causalrl.load(folder / "policy")


KINDS = {
    "fair": lambda d, p, _: causalrl.fqi(d, p),
    "loaded": reloaded,
    "neural": lambda d, p, _: causalrl.fqi(d, p, gamma=0, q=causalrl.Neural((4,), epochs=2)),
    "regressor": lambda d, p, _: causalrl.fqi(d, p, gamma=0, q=Ridge()),
    "budget": lambda d, p, _: causalrl.fqi(d, p, budget=0.4),
    "preprocessor": lambda d, p, _: causalrl.fqi(d, preprocessor=Smoothed()),
    "unaware": lambda d, p, _: causalrl.baselines(d)["unaware"],
    "full": lambda d, p, _: causalrl.baselines(d)["full"],
    "random": lambda d, p, _: causalrl.baselines(d)["random"],
    "tree": lambda d, p, _: causalrl.decision_tree(causalrl.fqi(d, p), d),
    "care": lambda d, p, _: causalrl.audit(causalrl.LoggedCare(), p, d, effort=0.1).policy,
    "rule": lambda d, p, _: causalrl.Rule(lambda now: np.take(ACTIONS, now.state > 0), data=d),
    "wrapper": lambda d, p, _: Wrapper(causalrl.fqi(d, p), d.schema),
    "d3rlpy": lambda d, p, _: from_d3rlpy(d, p),
    "pycfrl": lambda d, p, _: pycfrl.to_policy(Agent(), d),
}


@pytest.fixture(scope="module")
def study(linear):
    """Dates, labels as text, a discrete state, and follow-up of several lengths."""
    frame = linear.frame[(linear.frame.id < 120) & (linear.frame.time <= linear.frame.id % 3 + 1)]
    frame = frame.assign(
        time=pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * frame.time.to_numpy(), "D"),
        action=np.take(ACTIONS, frame.action.astype(int)),
        ward=np.where(np.random.default_rng(0).random(len(frame)) < 0.4, "east", "west"),
    ).reset_index(drop=True)
    data = load(frame, states=["state", "ward"])
    scm = causalrl.SCM.default(data)
    # A budget needs 40 draws. Two audits that are equal are so draw by draw, and a few show it.
    return frame, data, scm.fit(data, draws=40), scm.fit(data, draws=4)


def by_step(policy, frame):
    """Call `step` as its documentation says, with the rows in another order."""
    frame, answers, memory, last = frame[::-1], [], None, None
    for _, now in frame.groupby("time"):
        previous = None
        if last is not None:
            rows = pd.Index(last.id).get_indexer(now.id)
            previous, memory = (
                last.action.iloc[rows],
                memory and {k: x[rows] for k, x in memory.items()},
            )
        before = memory and {key: x.copy() for key, x in memory.items()}
        answer, after = policy.step(now.drop(columns=["action", "reward"]), previous, memory)
        assert all(np.array_equal(memory[key], x) for key, x in (before or {}).items())
        assert all(len(x) == len(now) for x in (after or {}).values())
        treats = answer["treat"] if np.ndim(answer) == 2 else answer == "treat"
        answers.append(pd.Series(np.asarray(treats, float), now.index))
        memory, last = after, now
    return pd.concat(answers).sort_index().to_numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_conformance(kind, study, tmp_path):
    frame, data, posterior, few = study
    policy = KINDS[kind](data, posterior, tmp_path)
    table = policy.action_probabilities(frame)
    assert list(table) == ACTIONS and (table >= 0).all(axis=None)
    np.testing.assert_allclose(table.sum(axis=1), 1)
    batch = table["treat"].to_numpy()
    np.testing.assert_allclose(by_step(policy, frame), batch)

    early = ((frame.id % 2 == 0) & (frame.time < "2024-01-10")).to_numpy()
    np.testing.assert_allclose(
        policy.action_probabilities(frame[early].assign(reward=9.0))["treat"], batch[early]
    )

    memory = taken = None
    for position, row in frame[frame.id == 2].iterrows():
        decision = policy.decide(row, memory, previous_action=taken)
        assert decision.probabilities["treat"] == pytest.approx(batch[position])
        memory, taken = json.loads(json.dumps(decision.memory)), row["action"]

    both = {"itself": policy, "wrapped": Wrapper(policy, None)}
    own, wrapped = causalrl.audit(both, few, data, effort=0.02, workers=1).values()
    np.testing.assert_allclose(*(x.table().drop(columns="value", level=0) for x in (own, wrapped)))
    assert own.value.mean + (own.optimism or 0) == pytest.approx(wrapped.value.mean, abs=1e-9)


def test_step_takes_people_who_skipped_visits_or_are_at_different_steps(linear):
    policy, frame = linear.policy, linear.frame[linear.frame.id < 200]
    first = frame[frame.time == 0]
    later = frame[frame.time == 1 + frame.id % 3]
    answer, _ = policy.step(later, first.action, policy.step(first, None, None)[1])
    expected = policy.action_probabilities(pd.concat([first, later]))[200:]
    assert np.array_equal(answer, expected) and answer.index.equals(later.index)
    with pytest.raises(causalrl.DataError, match="last visit was at 0"):
        policy.step(first, first.action, policy.step(first, None, None)[1])
    with pytest.raises(causalrl.DataError, match="not a memory from"):
        policy.step(later, first.action, {"high": np.zeros(200)})


def test_step_refuses_the_memory_of_another_policy_or_of_other_people(linear):
    policy, frame = linear.policy, linear.frame
    first, later = frame[frame.time == 0], frame[frame.time == 1]
    others = (
        causalrl.baselines(linear.data)["unaware"],
        causalrl.fqi(linear.data, causalrl.process()),
    )
    for other in others:
        with pytest.raises(causalrl.DataError, match="from another policy"):
            policy.step(later, first.action, other.step(first, None, None)[1])
    with pytest.raises(causalrl.DataError, match="same people, in the same order"):
        policy.step(later.sort_values("state"), first.action, policy.step(first, None, None)[1])
