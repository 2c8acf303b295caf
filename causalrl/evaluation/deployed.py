"""Value and unfairness when the policy itself chooses the actions, by simulation.

Value is E Σ gamma^t r_t until the process ends, by the parametric g-formula (Robins 1986): each
draw's model is run forward under the policy, in antithetic pairs of people. For value, the policy
sees states go missing as they do in the records. For deployed unfairness nothing is missing, as a
blank would hide some of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from causalrl._runtime.seeds import Stream
from causalrl._runtime.shortcuts import shortcut
from causalrl._runtime.slices import spans
from causalrl.constants.work import (
    DEPLOYED_PEOPLE,
    MIN_DEPLOYED_DRAWS,
    MIN_SIMULATED_PEOPLE,
    VALUE_PEOPLE,
)
from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Unshared
from causalrl.engine.step import Layer, run
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.arms import decided_once
from causalrl.evaluation.distances import barred, changes
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.logged import Disagreement
from causalrl.evaluation.people import People, WithBlanks, people_like
from causalrl.evaluation.plan import Plan, cost, piece
from causalrl.evaluation.resampling import effective_size
from causalrl.model.model import Draws
from causalrl.policies.fair_states import particles_for
from causalrl.policies.protocol import Policy, margin_for, replays
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.runner import Follow, PolicyRunner


@dataclass(frozen=True)
class ValueDefinition:
    """What value counts: the rewards of `horizon` decisions, discounted by `gamma`."""

    gamma: float
    horizon: int


@dataclass(frozen=True)
class Performance:
    """What a policy earns and chooses in use."""

    value: Estimate
    group_values: dict[int, Estimate]
    """The value in each group that has people."""
    actions: np.ndarray
    """How often a person gets each action, summed over the draws: (action,)."""
    so_far: np.ndarray
    """The value of the decisions up to each: (draw, step)."""
    survival: np.ndarray
    """The share of people whose process has not ended, after each step: (draw, step)."""
    doses: float
    """For a numeric action, the doses that a person gets, added up and summed over the draws."""


@dataclass(frozen=True)
class Deployed(Disagreement):
    """A policy's unfairness when it chooses the actions."""

    alike: bool
    """Whether all the simulated people got the same answer at each step, in every world."""


def discounted_rewards(
    worlds: Worlds, layers: Sequence[Layer], goal: ValueDefinition, first: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Run the worlds, and yield what each step's reward and ending add to the return, both
    (draw, person).

    The return is that of the horizon's decisions from the step `first`. A reward that is a state
    comes a step after its decision, so then one more step is run.
    """
    schema = worlds.schema
    end = first + goal.horizon
    late = schema.reward_is_state
    earlier = 0
    for step in islice(run(worlds, layers, end + late, decisions=end), first, None):
        if step == first:
            origin = worlds.waited
        discount = goal.gamma ** (worlds.waited - origin) * worlds.alive
        ending = schema.ending_value(worlds.real(schema.terminal))
        yield (earlier if late else discount) * worlds.real(schema.reward), discount * ending
        earlier = discount


def _returns(
    goal: ValueDefinition, policy: Policy, people: People, rng: np.random.Generator
) -> tuple:
    """Each group's mean discounted reward and the variance of that mean, both (draw, world); how
    often a person gets each action, (draw, action), and their doses, (draw,); and the two curves of
    a `Performance`."""
    worlds = people.population.worlds(people.draws, others=False)
    runner = WithBlanks(policy, people)
    weights = people.weights
    total = np.zeros(weights.shape)
    actions = np.zeros((len(weights), len(worlds.schema.actions)))
    doses = np.zeros(len(weights))
    layers = people, Follow(rng, runner), FreshNoise(rng, mirrored=True)
    late = worlds.schema.reward_is_state
    earned, survival = np.zeros((2, len(weights), goal.horizon + late))
    for step, (reward, ending) in enumerate(discounted_rewards(worlds, layers, goal)):
        total += reward + ending
        earned[:, max(step - late, 0)] += (weights * reward).sum(1)
        earned[:, step] += (weights * ending).sum(1)
        going_on = worlds.alive & (worlds.real(worlds.schema.terminal) <= 0)
        survival[:, step] = (weights * going_on).sum(1).clip(max=1)
        if step < goal.horizon and worlds.schema.decides_at(step):
            if worlds.schema.dosed:
                given = worlds.real(worlds.schema.action)
                doses += (weights * worlds.alive * given).sum(1)
                chosen = worlds.schema.action_column.spread(given)
            else:
                chosen = runner.real(worlds)[0][:, 0]
            actions += ((weights * worlds.alive)[:, None] @ chosen)[:, 0]
    pairs = np.mean(np.split(total, 2, 1), 0)
    world = worlds.group[: pairs.shape[1]]
    means, variances = np.zeros((2, *people.draws.shares.shape))
    for group in np.unique(world):
        returns = pairs[:, world == group]
        means[:, group] = returns.mean(1)
        # The donors are a systematic sample, whose variance shows in successive differences.
        variances[:, group] = (np.diff(returns) ** 2).mean(1) / 2 / returns.shape[1]
    return (
        means,
        variances,
        actions,
        doses,
        earned.cumsum(1)[:, : goal.horizon],
        survival[:, : goal.horizon],
    )


def _disagreement(
    horizon: int,
    shared: float,
    order: tuple,
    policy: Policy,
    people: People,
    rng: np.random.Generator,
) -> tuple:
    """How the policy's answers differ between worlds. `shared` and `order` are the plan's.

    It gives the worst pair's mean total variation, the variance of that mean, and the worst mean
    apart from eligibility, all (draw,). Then each step's worst pair's, and the effective number of
    people there, both (draw, step). Last, whether the answers varied within any step, (draw,).
    """
    worlds = people.population.worlds(people.draws, others=True)
    worlds.order = order or worlds.order
    schema = worlds.schema
    # An even choice among the actions shows which are allowed, just as the policy is told.
    runner = PolicyRunner([policy, ConstantPolicy.even(schema)] if schema.allowed else [policy])
    weights = people.weights
    gaps = forced = decisions = np.zeros(())
    steps, headcounts = np.zeros((2, len(weights), horizon))
    varied = np.zeros(len(weights), bool)
    layers = people, Follow(rng, runner), FreshNoise(rng), Unshared(shared, rng)
    for step in run(worlds, layers, horizon):
        probabilities, *allowed = runner.everywhere(worlds, exact=True)
        if schema.decides_at(step) and not varied.all():
            varied |= np.ptp(probabilities.numpy(), (2, 3)).max(0) > 1e-9
        counted = weights * worlds.alive * schema.decides_at(step)
        now = changes(probabilities, margin_for(policy, schema))[0] * counted[:, None]
        gaps = gaps + now
        decisions = decisions + counted
        if allowed:
            forced = forced + (barred(probabilities, *allowed) * counted[:, None]).sum(2)
        steps[:, step] = now.sum(2).max(1) / counted.sum(1).clip(min=1e-100)
        headcounts[:, step] = effective_size(counted)
    total = decisions.sum(1).clip(min=1e-100)
    pairs = gaps.sum(2)
    worst = pairs.max(1) / total
    residuals = gaps[np.arange(len(gaps)), pairs.argmax(1)] - worst[:, None] * decisions
    variance = (residuals**2).sum(1) / total**2
    return worst, variance, (pairs - forced).max(1) / total, steps, headcounts, varied


def _on_same_noise(
    measure: Callable, policies: Sequence[Policy], people: People, seed: list[int]
) -> list[tuple]:
    """Every policy meets the same people and noise, so differences between them are precise."""
    return [measure(policy, people, np.random.default_rng(seed)) for policy in policies]


def _simulate(
    measure: Callable,
    policies: Sequence[Policy],
    people: People,
    plan: Plan,
    horizon: int,
    load: tuple,
    mirrored: bool,
) -> Iterator[Iterator[np.ndarray]]:
    """For each policy, the arrays that `measure` gives, joined over pieces of the draws.

    `load` is what `cost` and `piece` take: the model, a decision's replays, and the worlds.
    `mirrored` is true for value, whose people come in antithetic pairs, and false for unfairness.
    """
    draws, count = people.donors.shape
    tasks = []
    for number, which in enumerate(spans(draws, piece(*load) // count)):
        seed = [plan.seed, Stream.ROLLOUTS, mirrored, number]
        tasks.append(partial(_on_same_noise, measure, policies, people.take(which), seed))
    label = "Value" if mirrored else "Deployed unfairness"
    work = draws * count * horizon * cost(*load)
    results: list[list] = []
    plan.gather(tasks, label, work, results.insert, plan.threaded(people.draws.model, policies))
    for pieces in zip(*results, strict=True):
        yield map(np.concatenate, zip(*pieces, strict=True))


def performance(
    policies: Sequence[Policy], draws: Draws, data: Trajectories, goal: ValueDefinition, plan: Plan
) -> list[Performance]:
    """What each policy earns and chooses, for the people whom the plan names."""
    if not policies:
        return []
    # The work suits the model's own fair policy, so that any policy meets the same people.
    load = draws.model, particles_for(draws.model), 1
    wanted = np.clip(len(data), *VALUE_PEOPLE) * plan.crowd
    affordable = plan.work / (len(draws) * goal.horizon * cost(*load))
    count = max(min(wanted, affordable), MIN_SIMULATED_PEOPLE)
    if count < wanted:
        shortcut(f"For value, each draw had {count:,.0f} simulated people, of {wanted:,.0f}.")
    people = people_like(data, draws, count // 2, plan, mirrored=True)
    shares = people.draws.shares
    results = _simulate(partial(_returns, goal), policies, people, plan, goal.horizon, load, True)
    performances = []
    for means, variances, actions, doses, so_far, survival in results:
        noise = float(np.sqrt((variances * shares**2).sum(1).mean()))
        groups = {
            group: Estimate(means[:, group], np.sqrt(variances[:, group].mean()))
            for group in np.unique(people.population.world).tolist()
        }
        value = Estimate((means * shares).sum(1), noise)
        performances.append(
            Performance(value, groups, actions.sum(0), so_far, survival, doses.sum())
        )
    return performances


def deployed(
    policies: Sequence[Policy],
    draws: Draws,
    data: Trajectories,
    goal: ValueDefinition,
    plan: Plan,
    *,
    strict: bool = False,
) -> list[Deployed]:
    """Each policy's unfairness when it chooses the actions.

    Noise makes the worst pair look worse, so a costly model thins the draws, and not the people.
    A `strict` bound needs every draw, and more people if they can be afforded.
    """
    load = draws.model, max(map(replays, policies)), data.schema.worlds
    affordable = plan.work / (goal.horizon * cost(*load))
    wanted = np.clip(len(data) / 2, *DEPLOYED_PEOPLE) * plan.crowd
    total = len(draws)
    kept = total if strict else int(min(total, max(affordable / wanted, MIN_DEPLOYED_DRAWS)))
    count = int(
        max(min(1.5 * wanted if strict else wanted, affordable / kept), MIN_SIMULATED_PEOPLE)
    )
    if kept < total or count < int(wanted):
        shortcut(f"Deployed unfairness used {kept} of {total} draws, with {count:,} people each.")
    people = people_like(data, draws.take(slice(kept)), count, plan, mirrored=False)
    measure = partial(_disagreement, goal.horizon, plan.shared, plan.order)
    results = _simulate(measure, policies, people, plan, goal.horizon, load, False)
    measured = []
    for policy, (worst, variance, own, steps, headcounts, varied) in zip(
        policies, results, strict=True
    ):
        # A policy that picks an arm and keeps it has one real decision. Later steps would dilute
        # that, so the figure is at least that step's.
        first = decided_once(policy, data)
        if first is not None and first < goal.horizon:
            dilution = max(steps[:, first].mean() / max(worst.mean(), 1e-100), 1)
            worst = np.maximum(worst, steps[:, first])
            variance *= dilution**2
            own = np.minimum(dilution * own, worst)
        unfairness = Estimate(worst, float(np.sqrt(variance.mean())), total - kept)
        apart = replace(unfairness, draws=own)
        measured.append(Deployed(unfairness, apart, steps, headcounts.mean(0), not varied.any()))
    return measured
