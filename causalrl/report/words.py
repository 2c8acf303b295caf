"""Numbers, policies and checks in words for a reader who has not seen the code."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from causalrl.data.schema import Presence, Schema, existence
from causalrl.errors import listing
from causalrl.policies.behaviour import BehaviourPolicy
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import ObservedStates
from causalrl.policies.protocol import Policy
from causalrl.policies.rules import ConstantPolicy, Rule
from causalrl.policies.tree import Tree
from causalrl.qlearning.confident import Confident
from causalrl.qlearning.greedy import Greedy
from causalrl.qlearning.smooth import Smooth
from causalrl.report.disclosure import unit

WITHHELD = "withheld"
QUESTIONS = {
    "noise by group": "Is what the model leaves unexplained alike in every group?",
    "noise by parents": "Has the model captured how each variable depends on its causes?",
    "noise over time": "Is what the model leaves unexplained new at each step?",
    "noise between states": "Do the states vary together as the model says?",
    "decisions": "Are the decisions alike on real records and on the model's?",
    "blanks": "Would the decisions be as fair if no state were blank?",
    "predictions": "Does the model predict each group's average at each step?",
    "subgroup predictions": "Does it do so for the people who were picked, too?",
    "group records": "Does the model give each group the course that its records show?",
    "extrapolation": "Do the imagined histories stay within what the data show?",
    "proxies": "Are the covariates, which are held fixed, unrelated to the group?",
    "record keeping": "Are the time of entry and missing values unrelated to the group?",
    "identities": "Do the decisions rest on a person's record, and not their id?",
    "group sizes": "Has every group enough people to check the model with?",
    "inference": "Did fitting the model go smoothly?",
    "allowed actions": "Does the policy keep to the actions that are allowed?",
    "recorded actions": "Does the model of the care give the actions that were recorded?",
    "steps and subgroups": "Is no step, and no kind of person, far worse off than the rest?",
    "order of states": "Is the result the same in whatever order the states are listed?",
    "compared values": "Do the values that are compared show how far the decisions differ?",
    "overlap": "Does the policy keep to actions that the data hold evidence on?",
}
"""What each check asks, by its name."""
METHODS = {
    "laplace": "Laplace approximation",
    "nuts": "NUTS (Markov chain Monte Carlo)",
    "svi": "variational inference",
    "samples": "draws from the analyst's own sampler",
    "given": "parameters given, not fitted",
}
"""The methods of inference, by their keywords."""


def _fixed(x: float, digits: int, signed: bool) -> str:
    """To so many decimals. What rounds to zero has no sign."""
    rounded = round(x, digits)
    sign = "+" if signed and rounded else ""
    return f"{rounded:{sign}z,.{digits}f}".replace("-", "\N{MINUS SIGN}")


def points(x: float, signed: bool = False) -> str:
    """A share in percentage points, with a second decimal where one would round it to nothing."""
    return _fixed(100 * x, 2 if 5e-5 <= abs(x) < 1e-3 else 1, signed)


def percent(x: float) -> str:
    """A share as `points`, with the sign for per cent."""
    return points(x) + "%"


def share(x: float) -> str:
    """A whole percentage that never rounds to all or to none. NaN is one that is withheld."""
    if math.isnan(x):
        return WITHHELD
    if 1e-9 < x < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= x < 1 - 1e-9 else f"{x:.0%}"


def rough_share(x: float, people: int) -> str:
    """A share in steps of five people or more, which never rounds to all or to none."""
    step = min(unit(people), 0.5)
    if 1e-9 < x < step:
        return f"<{step:.0%}"
    return f">{1 - step:.0%}" if 1 - step < x < 1 - 1e-9 else f"{round(x / step) * step:.0%}"


def exact(x: float) -> str:
    """A percentage that is compared with a threshold, so is hardly rounded."""
    return f"{100 * x:.4g}%"


def chance(x: float) -> str:
    """A probability, rounded down so that it never seems to reach a level that it missed."""
    return exact(math.floor(1000 * x + 1e-6) / 1000)


def number(x: float, scale: float | None = None, signed: bool = False) -> str:
    """To three significant figures of `scale`, so that a column's decimals line up."""
    size = abs(x if scale is None else scale)
    digits = max(2 - math.floor(math.log10(size)), 0) if size else 0
    return _fixed(x, digits, signed) if digits <= 8 else f"{x:.3g}"


def cell(x: Any) -> str:
    """A recorded or imagined value."""
    if pd.isna(x):
        return "missing"
    if not isinstance(x, float):
        return str(x)
    return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.4g}"


def tally(n: int, one: str, many: str | None = None) -> str:
    """A count with its noun, in the singular or the plural."""
    return f"{n:,} {one if n == 1 else many or one + 's'}"


def group(schema: Schema, name: Any) -> str:
    """A group's name as a heading. A number alone would not say what it is."""
    named = isinstance(schema.world_names[0], str) or str(name).endswith(" other groups")
    return name if named else f"{schema.sensitive[0]} {'near' if schema.graded else '='} {name}"


def describe(policy: Policy) -> str:
    """What a policy reads. Its name is the user's choice, so says nothing for sure."""
    match policy:
        case ConstantPolicy() if max(policy.probabilities) == 1:
            return "Always takes one action."
        case ConstantPolicy():
            return "Picks an action at random."
        case BehaviourPolicy():
            return "The decisions that were recorded, as the model estimates them."
        case Tree():
            return "A decision tree that imitates another policy."
        case Rule():
            return "A rule given as a function."
        case Greedy():
            return _learnt(policy) + (" Held to a capacity." if policy.capacity_constraint else "")
    return f"A policy of the class {type(policy).__name__}."


def _learnt(policy: Greedy) -> str:
    """How a learnt policy decides, in a sentence."""
    match policy:
        case Confident():
            return "Keeps to the logged care, averaged over worlds, unless it is sure of a gain."
        case Smooth():
            return "Learned; gives chances that change little between worlds."
    if policy.is_constant:
        return "Treats everyone alike, as far as the actions are open to them."
    if len(policy.q_models) > 1:
        return "Learned; blends a fair policy with one that sees the group."
    match policy.q_models[0].encoder:
        case FairStates():
            return "Learned from each person's states in all worlds at once."
        case ObservedStates(aware=True):
            return "Learned from the recorded states, with the group."
        case ObservedStates():
            return "Learned from the recorded states, without the group."
    return "Learned from custom features."


def listed_steps(steps: list[int]) -> str:
    """`step 1`, or `steps 1, 2`."""
    return f"{'step' if len(steps) == 1 else 'steps'} {listing(steps)}"


def _stages(presence: Presence, horizon: int | None) -> str:
    """The steps at which something exists."""
    steps = np.flatnonzero(existence(presence, horizon or len(presence))).tolist()
    onward = " and later" if presence[-1] and not horizon else ""
    if len(steps) > 3 and len(steps) == steps[-1] - steps[0] + 1:
        return f"at steps {steps[0]} to {steps[-1]}{onward}"
    return f"at {listed_steps(steps)}{onward}" if steps else "at the end"


def steps(schema: Schema) -> str:
    """What a horizon counts."""
    return "steps" if schema.decides else "decisions"


def design(schema: Schema) -> Iterator[str]:
    """What was declared or recognised of the study, beyond one row for each person and step."""
    if schema.horizon:
        yield f"The study is a series of {schema.horizon} {steps(schema)}, counted from 0."
    for name in schema.graded:
        yield (
            f"{name!r} is a quantity. Each person keeps their own in the real world, and is "
            f"compared at {listing(schema.columns[name].marks, 30)}. Tables of real people group "
            "them by the nearest of those."
        )
    if schema.dosed:
        yield (
            f"{schema.action!r} is a quantity. A decision counts as changed if that moves by more "
            f"than {schema.action_column.margin:g}."
        )
    if schema.treatments:
        yield f"{listing(schema.treatments, 30)} are chosen together, and listed in that order."
    if schema.randomised:
        yield f"{schema.action!r} was assigned at random."
    if schema.lower_is_better:
        yield "The reward is a harm: lower is better, and a gain is a fall."
    if schema.context:
        yield f"Neither the group nor the action affects {listing(schema.context, 30)}."
    if schema.score:
        yield f"{schema.score!r} is a recorded score, which may rest on all else that was known."
    for name in schema.incomplete:
        yield f"Where {name!r} is blank, the model imputes it."
    if schema.kept:
        yield f"{schema.action!r} is chosen once, at entry, and is then kept."
    elif schema.decides:
        yield f"{schema.action!r} is chosen only {_stages(schema.decides, schema.horizon)}."
    for name, presence in schema.stages.items():
        if name in schema.constants:
            yield f"{name!r} is recorded at entry, and may act at every step."
        else:
            yield f"{name!r} exists only {_stages(presence, schema.horizon)}."
    if schema.final:
        yield f"{schema.reward!r} is earned once, when follow-up ends."
    if schema.end and schema.reward in schema.made and any(schema.payoffs):
        lived = "waited" if schema.lower_is_better else "survived"
        yield f"The reward is the time {lived}, until {schema.end!r}."
    for kind, value in zip(ending_labels(schema), schema.endings, strict=True):
        yield f"The ending {kind!r} in {schema.terminal!r} adds {value:g} to the reward."
    for action, condition in zip(schema.actions, schema.allowed, strict=False):
        if condition:
            yield f"The action {action!r} is allowed only where: {condition}"
    if schema.clock.irregular:
        yield "Visits come at irregular times, which are the same in every world."
    if schema.clock.window:
        yield (
            f"Visits were put in windows of {schema.clock.describe()}. Those that share one were "
            f"merged by the rule {schema.clock.window!r}."
        )
    if schema.weights:
        yield f"Each person counts by their sampling weight, {schema.weights!r}."
    if schema.cluster:
        yield f"Value is for all sites like those in {schema.cluster!r}, not for these alone."


def ending_labels(schema: Schema) -> tuple[Any, ...]:
    """The kinds of ending, if the terminal column tells them apart."""
    return schema.levels(schema.terminal)[1:]
