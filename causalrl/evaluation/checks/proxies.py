"""Checks for what may stand in for the group: covariates, times of entry and patterns of blanks.

Each is the same in all of a person's worlds, so a policy that tells the group from them would score
as fair. They are found in two ways. `predicts_group` measures each one's link with the group.
`Exchanges` gives people those of donors from each group in turn, and asks the policy about each
version, which finds a proxy however the policy combines them. Only the user can say whether the
group moves a covariate, or whether it is a confounder.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
from scipy import stats

from causalrl._runtime.shortcuts import allowance
from causalrl.constants.checks import EXCHANGE_LIMIT, PROXY_LEVEL, PROXY_LIMIT
from causalrl.constants.work import (
    EXCHANGE_ROUNDS,
    EXCHANGED_VERSIONS,
    MAX_PROXY_ROWS,
    MIN_EXCHANGED_PEOPLE,
)
from causalrl.data import Trajectories
from causalrl.data.schema import ELAPSED
from causalrl.engine.layers import Do
from causalrl.engine.worlds import Worlds
from causalrl.errors import ModelError, listing
from causalrl.evaluation.checks.check import (
    Check,
    CheckedSample,
    Effect,
    by_group,
    judge,
    people_within,
)
from causalrl.inference.latent.imputation import complete
from causalrl.model.copula import Copula
from causalrl.model.model import Draws, Model
from causalrl.policies.preprocessor import indicators
from causalrl.policies.protocol import Policy, answers


def intervened(sample: CheckedSample, given: dict[str, np.ndarray]) -> Trajectories:
    """The sample's data with these values, and with the states that they would have led to in
    each person's own world. A blank state stays blank."""
    data = sample.data
    independent = replace(sample.posterior_mean, copula=Copula.independent(sample.model.states))
    worlds = Worlds.of(independent, data, 1)
    worlds.others.clear()
    states = {name: data.values[name].copy() for name in data.schema.states}
    setting = Do({name: values.reshape(len(data), -1) for name, values in given.items()})
    for step in sample.retrace(worlds, setting):
        for name, values in states.items():
            if (name, 0) in worlds.others:
                moved = worlds.others[name, 0][0, 0].numpy()
                values[worlds.people, step] = moved + 0 * values[worlds.people, step]
    return replace(data, values={**data.values, **states, **given})


def _with_record_keeping(
    copies: CheckedSample, sample: CheckedSample, donors: np.ndarray
) -> Iterator[tuple[str, Trajectories]]:
    """The `copies`, with their donors' times of entry, gaps between visits, or blanks.

    `donors` holds a position in the sample for each copy. One who was followed for less long
    lends the same gaps, or the same blanks, again.
    """
    data = sample.data
    lengths = data.lengths[donors, None]
    steps = np.arange(data.steps)
    if np.ptp(data.start):
        yield "the times of entry", replace(copies.data, start=data.start[donors])
    if data.schema.clock.irregular and lengths.max() > 1:
        own = copies.data.values[ELAPSED]
        lent = data.values[ELAPSED][donors[:, None], (steps - 1) % (lengths - 1).clip(min=1) + 1]
        given = {ELAPSED: np.where(np.isnan(lent + own), own, lent)}
        yield "the gaps between visits", intervened(copies, given)
    blanked = {}
    for state in sample.model.states:
        blank = sample.records.gaps(state)
        if blank.any():
            lent = blank[donors[:, None], steps % lengths]
            blanked[state] = np.where(lent, np.nan, copies.records.values[state][0])
    if blanked:
        yield "the blanks", replace(copies.data, values={**copies.data.values, **blanked})


class Exchanges:
    """Some people, many times over, each time with something of a donor's.

    `covariates` and `record_keeping` map the words for what was exchanged to a cohort whose people
    are flattened from (donors' group, half of that group, round, person). They hold only what
    varies in these data. The `held` covariates are exchanged together.
    """

    def __init__(self, sample: CheckedSample, held: Collection[str]) -> None:
        data = sample.data
        rng = sample.rng
        self.covariates: dict[str, Trajectories] = {}
        self.record_keeping: dict[str, Trajectories] = {}
        self.groups = {
            group: np.flatnonzero(members) for group, members in by_group(data) if members.sum() > 1
        }
        if len(self.groups) < 2:
            return
        versions = len(self.groups) * 2 * EXCHANGE_ROUNDS
        count = min(max(allowance(EXCHANGED_VERSIONS) // versions, MIN_EXCHANGED_PEOPLE), len(data))
        halves = [
            half
            for members in self.groups.values()
            for half in np.array_split(rng.permutation(members), 2)
        ]
        donors = np.ravel([rng.permutation(np.resize(x, EXCHANGE_ROUNDS * count)) for x in halves])
        people = np.tile(rng.permutation(len(data))[:count], versions)
        copies = replace(sample, records=sample.records.take(people))
        if held:
            given = {name: data.values[name][donors] for name in held}
            self.covariates[f"the covariates ({listing(held, 4)})"] = intervened(copies, given)
        self.record_keeping = dict(_with_record_keeping(copies, sample, donors))

    def effects(self, policy: Policy, cohorts: dict[str, Trajectories]) -> Iterator[Effect]:
        """The share of decisions that change with donors from each group, against the rest.

        It is the larger of two total variations: between the actions' overall shares, and between
        each person's answers. The latter takes its direction from one half of the donors and its
        size from the other, so that noise does not add to it.
        """
        sizes = np.array([len(members) for members in self.groups.values()])
        for what, data in cohorts.items():
            # (group, half, round, person, step, answer), for an average person's decision.
            probabilities = answers(policy, data) * data.attended[..., None]
            probabilities /= max(data.attended.sum(1).mean(), 1e-9)
            probabilities = probabilities.reshape(
                len(sizes), 2, EXCHANGE_ROUNDS, -1, *probabilities.shape[1:]
            )
            totals = probabilities.sum(-2)
            variance = (totals - totals.mean((0, 1, 2))).var((1, 2, 3)).max(-1)
            variance /= sizes.clip(max=len(data) / len(sizes))
            for k, group in enumerate(list(self.groups)[: 1 if len(sizes) == 2 else None]):
                contrast = -sizes / (sizes.sum() - sizes[k])
                contrast[k] = 1
                one, other = np.tensordot(contrast, probabilities.mean(2), 1)
                overall = abs((one + other).sum(1).mean(0)).sum()
                personal = (np.sign(one) * other + np.sign(other) * one).sum((1, 2)).mean()
                size = max(overall, personal) / 4
                yield Effect(
                    size,
                    np.sqrt(contrast**2 @ variance),
                    EXCHANGE_LIMIT,
                    f"{size:.1%} of the decisions change when people are given {what} of the "
                    f"group {group!r}, and not of another (the limit is {EXCHANGE_LIMIT:.0%})",
                )


def predicts_group(what: str, values: np.ndarray, world: np.ndarray, *, labelled: bool) -> Effect:
    """Cramér's V between people's values and their groups, less its bias in a sample (Bergsma
    2013). The size is 0 unless the link is more than chance.

    Numbers are cut at their deciles. Such a table hides a plain shift among its many cells, so the
    Kruskal-Wallis test may speak for it. Each test is a chi-squared statistic and its freedom.
    """
    tests = []
    if not labelled:
        groups = [values[world == group] for group in np.unique(world)]
        if len(groups) > 1 and np.ptp(values):
            tests.append((stats.kruskal(*groups).statistic, len(groups) - 1))
        if len(np.unique(values)) > 10:
            values = np.quantile(values, np.linspace(0.1, 0.9, 9)).searchsorted(values)
    table = stats.contingency.crosstab(values, world).count
    pearson = stats.chi2_contingency(table, correction=False)
    tests.append((pearson.statistic, pearson.dof))
    rows = len(world) * max(min(table.shape) - 1, 1)
    size = np.sqrt(max(0, *(statistic - freedom for statistic, freedom in tests)) / rows)
    if any(stats.chi2.sf(*test) < PROXY_LEVEL for test in tests):
        return Effect(
            size,
            min(rows**-0.5, PROXY_LIMIT),
            PROXY_LIMIT,
            f"{what}, held fixed in every world, predicts the group (the link is {size:.2f} by "
            f"Cramér's V, where 0 is none and 1 is perfect; the limit is {PROXY_LIMIT:g})",
        )
    words = f"{what}, which is held fixed in every world, has no clear link with the group"
    if size >= 0.005:
        words += f" (it is {size:.2f} by Cramér's V, which may be chance)"
    return Effect(0.0, 0.0, PROXY_LIMIT, words)


def record_keeping(data: Trajectories, in_use: Iterable[Effect]) -> Check:
    """The check that the time of entry and the pattern of blanks do not tell the group. `in_use`
    holds what a policy was seen to do with them."""
    habits = {"the time of entry": data.start}
    for state in data.schema.states:
        blank = np.isnan(data.values[state]) & data.followed & data.exists(state)
        missing = blank.sum(1) / data.lengths
        habits[f"how often {state!r} is missing"] = 1.0 * (missing > missing.mean())
    for name in data.schema.incomplete:
        habits[f"whether {name!r} is missing"] = 1.0 * np.isnan(data.values[name])
    links = [
        predicts_group(what, values, data.world, labelled=False)
        for what, values in habits.items()
        if np.ptp(values)
    ]
    return judge(
        "record keeping",
        [*links, *in_use],
        "A policy that responds to it can discriminate and still score as fair. Count time from "
        "each person's entry, or add a state that says whether the value was recorded.",
        vital=True,
    )


def undeclared(model: Model, data: Trajectories) -> dict[str, Effect]:
    """The covariates, and the site, that the graph says have nothing to do with some attribute,
    each with how well it predicts those attributes.

    The graph relates the two if the attribute moves the covariate, or is confounded by it. One that
    it relates to other attributes is left out, unless it goes with the rest too.
    """
    schema = data.schema
    dag = model.graph.dag
    links = {}
    for name in schema.baseline[len(schema.sensitive) :]:
        related = np.array(
            [
                name in dag and (dag.has_edge(name, attribute) or nx.has_path(dag, attribute, name))
                for attribute in schema.sensitive
            ]
        )
        if related.all():
            continue
        strata, group = (
            np.ravel_multi_index((schema.world_codes * kept).T, schema.world_shape)[data.world]
            for kept in (related, ~related)
        )
        values = data.values[name]
        labelled = bool(schema.columns[name].levels)
        if related.any() and not labelled:  # The attributes may go with each other.
            values = pd.Series(values).groupby(strata).rank(pct=True).to_numpy()
        known = ~np.isnan(values)
        if not known.any():
            continue
        what = f"the covariate {name!r}"
        link = predicts_group(what, values[known], group[known], labelled=labelled)
        if link.size or not related.any():
            links[name] = link
    return links


def _linked(links: dict[str, Effect], data: Trajectories) -> list[str]:
    """The covariates whose link with the group is clear."""
    return [name for name in links if links[name].size and name in data.schema.covariates]


def _advice(names: Iterable[str], data: Trajectories) -> str:
    advice = (
        "If it only goes with the group, as age may, fit SCM.default(data, "
        f"confounders={list(names)!r}), or draw an edge from it to the attribute."
    )
    movable = [name for name in names if name in data.schema.covariates]
    if movable:
        advice += (
            f" If the group moves it, fit SCM.default(data, affected={movable!r}), or draw an edge "
            "to it from the attribute."
        )
    return f"{advice} The command has --confounders and --affected."


def proxies(model: Model, data: Trajectories, in_use: Iterable[Effect] = ()) -> Check:
    """The check that no undeclared covariate tells the group. `in_use` holds what a policy was
    seen to do with the covariates."""
    links = undeclared(model, data)
    effects = [links[name] for name in links if name in data.schema.covariates]
    advice = "A rule that uses it can discriminate and still score as fair. "
    advice += _advice(_linked(links, data) or links, data)
    return judge("proxies", [*effects, *in_use], advice, vital=True)


def _as_in_group(
    data: Trajectories, name: str, target: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each person's value of a covariate, had their group the distribution of the `target` people.

    A number keeps its rank within the group, with ties broken at random. Labels with no order have
    no rank, so as few of them change as can: the maximal coupling.
    """
    values = data.values[name].copy()
    known = ~np.isnan(values)
    if not known.all():  # A blank stays one.
        if target[known].any():
            values[known] = _as_in_group(data.take(known), name, target[known], rng)
        return values
    theirs = np.sort(values[target])
    labels = len(indicators(data.schema.columns[name]))
    if not labels:
        for _, members in by_group(data):
            count = members.sum()
            order = np.flatnonzero(members)[np.lexsort((rng.random(count), values[members]))]
            values[order] = theirs[((np.arange(count) + 0.5) / count * len(theirs)).astype(int)]
        return values
    codes = values.astype(int)
    uniform = rng.random(len(data))
    wanted = np.bincount(codes[target], minlength=labels) / target.sum()
    for _, members in by_group(data):
        shares = np.bincount(codes[members], minlength=labels) / members.sum()
        leaving = members & (uniform * shares[codes] > wanted[codes])
        if leaving.any():
            room = (wanted - shares).clip(min=0)
            values[leaving] = rng.choice(labels, leaving.sum(), p=room / room.sum())
    return values


def refuse_proxies(
    policy: Policy, posterior_mean: Draws, data: Trajectories, rng: np.random.Generator
) -> None:
    """Refuse a policy that would be unfair, were the group to move its undeclared covariates.

    Those with a clear link are moved as a monotone effect would move them. Others, and the site,
    may tell the group only together, which an exchange of them all between the groups shows.
    """
    links = undeclared(posterior_mean.model, data)
    if not links or not np.ptp(data.world):
        return
    people = np.sort(rng.permutation(len(data))[: people_within(data, MAX_PROXY_ROWS)])
    sample = CheckedSample(posterior_mean, complete(posterior_mean, data.take(people), rng), rng)
    linked = _linked(links, data)
    share = 0.0
    if linked:
        versions = [
            {name: _as_in_group(data, name, members, rng)[people] for name in linked}
            for _, members in by_group(data)
        ]
        chosen = [answers(policy, intervened(sample, x))[sample.data.attended] for x in versions]
        share = max(abs(one - other).sum(1).mean() / 2 for one, other in combinations(chosen, 2))
    if share <= EXCHANGE_LIMIT:
        exchanges = Exchanges(sample, links)
        check = judge("proxies", exchanges.effects(policy, exchanges.covariates), "")
        if check.outcome != "failed":
            return
        share = check.effect
    names = linked or links
    raise ModelError(
        f"The policy's decisions would rest on {listing(names)}, which goes with the group but is "
        f"held the same in every world. That could hide an unfairness of {share:.2f}. Say which it "
        f"is. {_advice(names, data)}"
    )
