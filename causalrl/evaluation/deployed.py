"""Value and unfairness when the policy itself chooses the actions, by simulation.

Value is E Σ gamma^t r_t until the process ends, by the parametric g-formula (Robins 1986): each
draw's model is run forward under the policy, in antithetic pairs of people. The policy meets blanks
like the records' there. Deployed unfairness is with nothing blank, as a blank would hide some.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from causalrl._runtime.parallel import spans
from causalrl._runtime.seeds import Stream
from causalrl._runtime.shortcuts import shortcut
from causalrl.data import Trajectories
from causalrl.engine.layers import FreshNoise, Unshared
from causalrl.engine.step import Layer, run
from causalrl.engine.worlds import Worlds
from causalrl.evaluation.arms import first_decision, keeps_its_arm
from causalrl.evaluation.estimate import Estimate
from causalrl.evaluation.people import People, WithBlanks, people_like
from causalrl.evaluation.plan import Plan, Task, barred, cost, distances, piece
from causalrl.model.model import Draws
from causalrl.policies.fair_states import particles_for
from causalrl.policies.protocol import Policy, replays
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.runner import Follow, PolicyRunner

_FEWEST_DRAWS = 40

Measure = partial[tuple[np.ndarray, ...]]
"""From a policy, draws, people and a generator, to arrays with draws on the first axis."""


@dataclass(frozen=True)
class ValueDefinition:
    gamma: float
    horizon: int


@dataclass(frozen=True)
class Performance:
    """What a policy earns and chooses in use."""

    value: Estimate
    group_values: dict[int, Estimate]
    """The value in each group that has people."""
    action_shares: np.ndarray


@dataclass(frozen=True)
class Deployed:
    """A policy's unfairness when it chooses the actions."""

    unfairness: Estimate
    own: Estimate
    """The same, apart from eligibility."""
    steps: np.ndarray
    """The total variation for each step's worst pair: (draw, step)."""
    headcounts: np.ndarray
    """How many equally weighted people a draw's figure rests on: (step,)."""
    alike: bool
    """Whether all the simulated people got the same answer at each step, in every world."""


def earnings(
    worlds: Worlds,
    layers: Sequence[Layer],
    goal: ValueDefinition,
    first: int = 0,
    watch: Callable[[np.ndarray], None] | None = None,
) -> np.ndarray:
    """The discounted reward of the horizon's decisions from the step `first`: (draw, person).

    `watch` is told who is alive after each decision.
    """
    schema, end, origin = worlds.schema, first + goal.horizon, None
    late, total, before = schema.reward_is_state, np.zeros(()), np.zeros(())
    for _ in islice(run(worlds, layers, end + late, decisions=end), first, None):
        if watch and worlds.step < end and schema.decides_at(worlds.step):
            watch(worlds.alive)
        origin = worlds.waited if origin is None else origin
        counts = goal.gamma ** (worlds.waited - origin) * worlds.alive
        # A reward that is a state comes a step later.
        total = total + (before if late else counts) * worlds.real(schema.reward)
        total, before = total + counts * schema.worth(worlds.real(schema.terminal)), counts
    return total


def _returns(
    goal: ValueDefinition, policy: Policy, draws: Draws, people: People, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Each group's mean discounted reward and the variance of that mean, both (draw, world), and
    how often a person gets each action, (draw, action)."""
    worlds = people.population.worlds(draws, others=False)
    asked = WithBlanks(policy, people)
    weights = people.weights
    taken = np.zeros((len(draws), len(worlds.schema.actions)))

    def count_actions(alive: np.ndarray) -> None:
        taken[:] += ((weights * alive)[:, None] @ asked.real(worlds)[0][:, 0])[:, 0]

    layers = people, Follow(rng, asked), FreshNoise(rng, mirrored=True)
    total = earnings(worlds, layers, goal, watch=count_actions)
    pairs = np.mean(np.split(total, 2, 1), 0)
    world = people.population.world[: pairs.shape[1]]
    means, variances = np.zeros((2, *people.shares.shape))
    for group in np.unique(world):
        own = pairs[:, world == group]
        means[:, group] = own.mean(1)
        # The donors are a systematic sample, whose variance shows in successive differences.
        variances[:, group] = (np.diff(own) ** 2).mean(1) / 2 / own.shape[1]
    return means, variances, taken


def _disagreement(
    horizon: int,
    shared: float,
    order: tuple[str, ...],
    policy: Policy,
    draws: Draws,
    people: People,
    rng: np.random.Generator,
) -> tuple[np.ndarray, ...]:
    """The worst pair's mean total variation and the variance of that mean, both (draw,). Then each
    step's worst pair's, and the effective number of people there, both (draw, step). Last, whether
    the answers varied within any step, and the worst pair's mean apart from eligibility."""
    worlds = people.population.worlds(draws, others=True)
    worlds.order = order or worlds.order
    # A lottery among all the actions shows which are allowed, just as the policy is told.
    witness = [ConstantPolicy.even(worlds.schema)] if worlds.schema.allowed else []
    asked = PolicyRunner([policy, *witness])
    weights = people.weights
    gaps = own = decisions = np.zeros(())
    steps, headcounts = np.zeros((2, len(draws), horizon))
    varied = np.zeros(len(draws), bool)
    layers = people, Follow(rng, asked), FreshNoise(rng), Unshared(shared, rng)
    for _ in run(worlds, layers, horizon):
        decides = worlds.schema.decides_at(worlds.step)
        deciding = worlds.alive & decides
        probabilities, *allowed = asked.everywhere(worlds)
        if decides and not varied.all():
            varied |= np.ptp(probabilities.numpy(), (2, 3)).max(0) > 1e-9
        now = distances(probabilities).numpy() * deciding[:, None]
        gaps = gaps + now
        own = own + now - (barred(probabilities, *allowed) * deciding[:, None] if allowed else 0)
        decisions = decisions + deciding
        counted = weights * deciding
        total = counted.sum(1).clip(min=1e-100)
        steps[:, worlds.step] = (now @ counted[..., None])[..., 0].max(1) / total
        headcounts[:, worlds.step] = total**2 / (counted**2).sum(1).clip(min=1e-100)
    weights = weights / (weights * decisions).sum(1, keepdims=True).clip(min=1e-300)
    pairs = np.einsum("dpn,dn->dp", gaps, weights)
    worst = gaps[np.arange(len(gaps)), pairs.argmax(1)]
    spread = (weights * (worst - pairs.max(1, keepdims=True) * decisions)) ** 2
    own = np.einsum("dpn,dn->dp", own, weights).max(1)
    return pairs.max(1), spread.sum(1), steps, headcounts, varied, own


def _piece(
    measure: Measure, policies: Sequence[Policy], draws: Draws, people: People, seed: list[int]
) -> list[tuple[np.ndarray, ...]]:
    """Every policy meets the same people and noise, so differences between them are precise."""
    return [measure(x, draws, people, np.random.default_rng(seed)) for x in policies]


def _simulate(
    measure: Measure,
    policies: Sequence[Policy],
    draws: Draws,
    everyone: People,
    horizon: int,
    plan: Plan,
    *,
    heaviest: int,
    mirrored: bool,
) -> list[list[np.ndarray]]:
    """If `mirrored`, people come in pairs, in the real world alone; otherwise in every world."""
    model = draws.model
    worlds = 1 if mirrored else model.schema.worlds
    people = len(everyone.population.world)
    tasks: list[Task] = []
    for which in spans(len(draws), piece(model, heaviest, worlds) // people):
        seed, some = [plan.seed, Stream.ROLLOUTS, mirrored, len(tasks)], everyone.take(which)
        tasks.append(partial(_piece, measure, policies, draws.take(which), some, seed))
    results: list[list[tuple[np.ndarray, ...]]] = []
    work = len(draws) * people * horizon * cost(model, heaviest, worlds)
    plan.gather(
        tasks,
        "Value" if mirrored else "Deployed unfairness",
        work,
        lambda _, x: results.append(x),
        threads=plan.threaded(model, policies),
    )
    return [
        [np.concatenate(parts) for parts in zip(*own, strict=True)]
        for own in zip(*results, strict=True)
    ]


def in_use(
    policies: Sequence[Policy], draws: Draws, data: Trajectories, goal: ValueDefinition, plan: Plan
) -> list[Performance]:
    """What each policy earns and chooses, for the people whom the plan names."""
    if not policies:
        return []
    # A larger sample has a narrower posterior, which takes more simulated people to resolve. The
    # plan suits the model's own fair policy, so that any policy meets the same people and noise.
    heaviest, wanted = particles_for(draws.model), np.clip(len(data), 500, 8000) * plan.crowd
    affordable = plan.work / (len(draws) * goal.horizon * cost(draws.model, heaviest, 1))
    count = max(min(wanted, affordable), 100)
    if count < wanted:
        shortcut(f"For value, each draw had {count:,.0f} simulated people, of {wanted:,.0f}.")
    people = people_like(data, draws, int(count // 2), plan, mirrored=True)
    given = partial(_returns, goal), policies, draws, people, goal.horizon, plan
    found = []
    for means, variances, taken in _simulate(*given, heaviest=heaviest, mirrored=True):
        noise = float(np.sqrt((variances * people.shares**2).sum(1).mean()))
        value = Estimate((means * people.shares).sum(1), noise)
        groups = {
            int(group): Estimate(means[:, group], np.sqrt(variances[:, group].mean()))
            for group in np.unique(people.population.world)
        }
        found.append(Performance(value, groups, taken.sum(0) / max(taken.sum(), 1e-300)))
    return found


def values(
    policies: Sequence[Policy], draws: Draws, data: Trajectories, goal: ValueDefinition, plan: Plan
) -> list[tuple[Estimate, dict[int, Estimate]]]:
    """Each policy's value in the population, and in each group that has people."""
    return [(x.value, x.group_values) for x in in_use(policies, draws, data, goal, plan)]


def deployed(
    policies: Sequence[Policy],
    draws: Draws,
    data: Trajectories,
    goal: ValueDefinition,
    plan: Plan,
    *,
    strict: bool = False,
) -> list[Deployed]:
    """Noise makes the worst pair look worse, so a costly model thins the draws, not the people.

    A `strict` bound needs every draw, and more people if they can be afforded.
    """
    heaviest, count = max(map(replays, policies)), len(draws)
    affordable = plan.work / (goal.horizon * cost(draws.model, heaviest, data.schema.worlds))
    wanted = np.clip(len(data) / 2, 300, 2000) * plan.crowd
    kept = count if strict else int(min(count, max(affordable / wanted, _FEWEST_DRAWS)))
    people = int(max(min(wanted * (1 + strict / 2), affordable / kept), 100))
    if kept < count or people < int(wanted):
        shortcut(f"Deployed unfairness used {kept} of {count} draws, with {people:,} people each.")
    draws = draws.take(slice(kept))
    measure = partial(_disagreement, goal.horizon, plan.shared, plan.order)
    everyone = people_like(data, draws, people, plan, mirrored=False)
    given = measure, policies, draws, everyone, goal.horizon, plan
    results = _simulate(*given, heaviest=heaviest, mirrored=False)
    found = []
    for policy, result in zip(policies, results, strict=True):
        worst, variance, steps, headcounts, varied, own = result
        first = first_decision(data)
        if first < goal.horizon and keeps_its_arm(policy, data):
            dilution = max(steps[:, first].mean() / max(worst.mean(), 1e-100), 1)
            worst, variance = np.maximum(worst, steps[:, first]), variance * dilution**2
            own = np.minimum(dilution * own, worst)
        unfairness = Estimate(worst, float(np.sqrt(variance.mean())), count - kept)
        apart = replace(unfairness, draws=own)
        found.append(Deployed(unfairness, apart, steps, headcounts.mean(0), not varied.any()))
    return found
