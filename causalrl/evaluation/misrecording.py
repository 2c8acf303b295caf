"""Logged unfairness if some people's group is recorded wrongly.

A model of such records has the groups too close together, so a policy that only undoes that much
looks fair. Suppose that a share λ of the labels are a random person's, whatever the rest of the
record. Then, with p the share that has a person's label, and z their fixed covariates and site,

    P(true group w | label, records) ∝ ((1 - λ) [w is the label] + λ p) P(w | z) p(records | w, θ).

Data augmentation (Tanner and Wong 1987) draws the true groups and the parameters θ in turn. The
worlds are then those of the true group, and a policy goes on seeing the label, with its error.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

from causalrl._runtime.progress import track
from causalrl._runtime.seeds import Stream, stream
from causalrl.constants.work import (
    MISRECORDING_CHOICE_ROUNDS,
    MISRECORDING_IMPUTATIONS,
    MISRECORDING_REMAINDER,
)
from causalrl.data import Trajectories
from causalrl.engine.actions import sample_actions
from causalrl.errors import holding_warnings
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.likelihood import likelihood_factors, scored
from causalrl.evaluation.logged import logged
from causalrl.evaluation.observed.balancing import additive_design
from causalrl.evaluation.plan import Plan
from causalrl.inference.fit import Fit, fit_parameters
from causalrl.inference.fit import fit as fit_model
from causalrl.inference.options import Sampling
from causalrl.model.model import Draws, Model
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import CodedPolicy, Policy, ask, replays, self_contained
from causalrl.policies.visit import Answer, Memory, Visit

_MOST_TILT = 1000.0
"""The most by which a person's log odds of a wrong label are moved."""


@dataclass(frozen=True, eq=False)
class _SeeingLabels(CodedPolicy):
    """A policy that sees each person's label. Where that is wrong, it and the true group are
    mistaken for each other in every world."""

    policy: Policy
    ids: pd.Index
    true: np.ndarray
    recorded: np.ndarray

    @property
    def replays(self) -> int:
        return replays(self.policy)

    @property
    def self_contained(self) -> bool:
        return self_contained(self.policy)

    def answer(self, visit: Visit, memory: Memory) -> Answer:
        people = np.resize(self.ids.get_indexer(visit.ids), len(visit))
        true = self.true[people]
        recorded = self.recorded[people]
        world = visit.world
        seen = np.select([world == true, world == recorded], [recorded, true], world)
        labels = zip(self.schema.sensitive, self.schema.world_codes[seen].T * 1.0, strict=True)
        return ask(self.policy, replace(visit, values=visit.values | dict(labels)), memory)


def _given_baseline(model: Model, guess: Trajectories) -> np.ndarray:
    """P(w | z), (person, world), by a logistic regression of the groups in the last `guess`. The
    model has no mechanism for z, so a confounder tells of the group through this alone."""
    probabilities = np.tile(_shares(guess), (len(guess), 1))
    if model.fixed and np.ptp(guess.world):
        schema = guess.schema
        design = additive_design((guess.values[x], bool(schema.levels(x))) for x in model.fixed)
        regression = LogisticRegression(solver="newton-cg").fit(design, guess.world)
        probabilities[:, regression.classes_] = regression.predict_proba(design)
    return probabilities


def _true_groups(
    draw: Draws, data: Trajectories, guess: Trajectories, random: float, rng: np.random.Generator
) -> np.ndarray:
    """The next draw of each person's true group, if this share of the labels are `random`."""
    worlds = range(data.schema.worlds)
    wrong = data.world[:, None] != worlds
    common = _shares(data)[data.world]
    prior = ((1 - random) * ~wrong + random * common[:, None]) * _given_baseline(draw.model, guess)
    cells = scored(draw.model, data)
    # The deciders are taken to have seen the true group, so their actions tell of it too.
    logs = [
        likelihood_factors(draw, data._in_groups(k), cells, actions=True).sum(0)[0] for k in worlds
    ]
    own = np.array(logs)[data.world, range(len(data))]
    evidence = np.nan_to_num(logs - own).T.clip(-_MOST_TILT / 2, _MOST_TILT / 2)
    with np.errstate(divide="ignore"):
        logits = np.log(prior + 1e-100 * ~wrong) + evidence

    def posterior(tilt: float) -> np.ndarray:
        return special.softmax(logits + tilt * wrong, 1)

    def excess(tilt: float) -> float:
        return np.sum(posterior(tilt) * wrong) - random * np.sum(1 - common)

    # The records may point to another number of wrong labels than the one that is being tried.
    tilt = optimize.brentq(excess, -_MOST_TILT, _MOST_TILT, xtol=0.01)
    return sample_actions(posterior(tilt), rng.random(len(data))).astype(int)


def _shares(data: Trajectories) -> np.ndarray:
    return np.bincount(data.world, minlength=data.schema.worlds) / len(data)


def _imputations(
    fit: Fit, data: Trajectories, share: float, plan: Plan
) -> Iterator[tuple[Trajectories, Draws]]:
    """The data with their true groups, and the model's draws given those, a few times over."""
    shares = _shares(data)
    random = share / (1 - shares[shares > 0].min())
    # Each round leaves this much of the labels' bias: the fraction of missing information.
    left = random * (2 - random)
    warmup = math.ceil(math.log(MISRECORDING_REMAINDER) / math.log(left))
    count = math.ceil(len(fit.audited) / MISRECORDING_IMPUTATIONS)
    rng = stream(plan.seed, Stream.MISRECORDING)
    draws = fit.posterior_mean
    true = data
    for turn in track(range(warmup + MISRECORDING_IMPUTATIONS), "Wrong labels", plan.progress):
        true = data._in_groups(_true_groups(draws.take(slice(1)), data, true, random, rng))
        sampling = Sampling(count, seed=int(rng.integers(2**31)), effort=max(plan.effort, 1))
        with holding_warnings():  # The audited fit has given them.
            # Terms that were chosen on wrong labels take up part of what the group does.
            if fit.spec and (turn + 1) % MISRECORDING_CHOICE_ROUNDS == 0:
                draws = fit_model(fit.spec, sampling, true).draws
            else:
                draws = fit_parameters(draws.model, sampling, true).draws
        if turn >= warmup:
            yield true, draws


def misrecorded_unfairness(
    policy: Policy, fit: Fit, data: Trajectories, members: np.ndarray, share: float, plan: Plan
) -> Estimate:
    """Logged unfairness among the `members`, a mask, if up to this share of the people with any one
    label truly belong to another group."""
    parts = []
    for true, draws in _imputations(fit, data, share, plan):
        asked = policy
        if not isinstance(policy, LoggedCare):
            asked = _SeeingLabels(data.schema, policy, pd.Index(data.ids), true.world, data.world)
        (measured,) = logged([asked], draws, true.take(members), replace(plan, kept=[]))
        parts.append(measured.unfairness.draws)
    return Estimate(np.transpose(parts).ravel()[: len(fit.audited)])
