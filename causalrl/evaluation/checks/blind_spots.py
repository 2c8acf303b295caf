"""Checks for ways in which a policy could score as fair, or good, without being so."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from causalrl.constants.checks import FEWEST
from causalrl.data import Trajectories
from causalrl.data.conditions import holds
from causalrl.errors import CausalRLError
from causalrl.evaluation.checks.check import Check, Effect, judge
from causalrl.model.records import cells_of
from causalrl.policies.protocol import Policy, answers, self_contained
from causalrl.qlearning.positivity import PositivityViolation, decisions_of

_UNSUPPORTED, _IN_VOID, _PROBED = 0.02, 0.02, 300
_PROXY, _LUCK = 0.15, 0.002  # Every covariate is tried, so a link must be unlikely by chance.


def predicts_group(what: str, values: np.ndarray, world: np.ndarray, *, labelled: bool) -> Effect:
    """Cramér's V, less its bias in a sample (Bergsma 2013), if the link is more than chance.

    A table of deciles hides a plain shift among its many cells, so a rank test may speak for it.
    """
    tests, groups = [], [values[world == k] for k in np.unique(world)]
    if not labelled and len(groups) > 1 and np.ptp(values * 1.0):
        tests.append((stats.kruskal(*(x * 1.0 for x in groups)).statistic, len(groups) - 1))
    if len(np.unique(values)) > 10 and not labelled:
        values = np.searchsorted(np.quantile(values, np.linspace(0.1, 0.9, 9)), values)
    table = pd.crosstab(values, world).to_numpy()
    expected = np.outer(table.sum(1), table.sum(0)) / len(world)
    tests.append((((table - expected) ** 2 / expected).sum(), np.subtract(table.shape, 1).prod()))
    rows = len(world) * max(min(table.shape) - 1, 1)
    size = np.sqrt(max(0, *(squares - freedom for squares, freedom in tests)) / rows)
    if not any(stats.chi2.sf(*test) < _LUCK for test in tests):
        seen = f" (it is {size:.2f} by Cramér's V, which may be chance)" * bool(size >= 0.005)
        words = f"{what}, which is held fixed in every world, has no clear link with the group"
        return 0.0, 0.0, _PROXY, words + seen
    words = (
        f"{what}, held fixed in every world, predicts the group (the link is "
        f"{size:.2f} by Cramér's V, where 0 is none and 1 is perfect; the limit is {_PROXY:g})"
    )
    return size, min(rows**-0.5, _PROXY), _PROXY, words


def record_keeping(data: Trajectories, in_use: Iterable[Effect] = ()) -> Check:
    """The time of entry and the pattern of blanks are the same in every world, like a proxy."""
    seen = {"the time of entry": data.start}
    for state in data.schema.states:
        missing = (np.isnan(data.values[state]) & data.followed & data.exists(state)).sum(
            1
        ) / data.lengths
        seen[f"how often {state!r} is missing"] = missing > missing.mean()
    effects = (
        predicts_group(what, x, data.world, labelled=False)
        for what, x in seen.items()
        if np.ptp(x * 1.0)
    )
    advice = (
        "A policy that responds to it can discriminate and still score as fair. Count time from "
        "each person's entry, or add a state that says whether the value was recorded."
    )
    return judge("record keeping", [*effects, *in_use], advice, vital=True)


def refuse_peeking(name: str, policy: Policy, data: Trajectories, scale: float = 1.0) -> None:
    """A policy that looks across rows would see all worlds at once, and be scored wrongly."""
    if self_contained(policy):
        return
    data = data.take(slice(_PROBED))
    order = np.argsort(data.values[data.schema.states[0]][:, 0], kind="stable")
    together, third = answers(policy, data), len(data) // 3 + 1
    gaps = (together[x] - answers(policy, data.take(x)) for x in (order[:third], order[-third:]))
    if any(np.abs(gap).mean() > 1e-3 * scale for gap in gaps):
        raise CausalRLError(
            f"The {name} answered differently for the same people when asked about fewer "
            "of them. An answer must depend on its own row alone: compute cut-offs such as a "
            "median beforehand, and return probabilities rather than random draws."
        )


def identities(policy: Policy, data: Trajectories) -> Check:
    """What a policy looks up, or has cached, by id is the same in every world."""
    share, data = 0.0, data.take(slice(_PROBED))
    if not self_contained(policy):  # Ours never read an id.
        swapped = replace(data, ids=np.roll(data.ids, 1))
        change = (answers(policy, data) - answers(policy, swapped))[data.attended]
        share = float(np.abs(change).sum() / 2 / max(len(change), 1))
    if share <= 1e-3:
        return Check("identities", True, share, 1e-3, "The policy's answers do not depend on ids.")
    finding = f"{share:.0%} of the policy's answers change when people swap ids."
    advice = (
        "The audit cannot see what it knows by id. Make that a state, or keep it in the memory."
    )
    return Check("identities", False, share, 1e-3, finding, advice)


def group_sizes(data: Trajectories) -> Check:
    """The other checks cannot see a flaw in a handful of people, so must not vouch for them."""
    sizes = np.bincount(data.world)
    smallest = int(np.where(sizes > 0, sizes, len(data) + 1).argmin())
    finding = (
        f"The smallest group, {data.schema.world_names[smallest]!r}, has {sizes[smallest]:,} "
        f"people (at least {FEWEST} are needed)."
    )
    if sizes[smallest] >= FEWEST:
        return Check("group sizes", True, float(sizes[smallest]), FEWEST, finding)
    advice = "That is too few to check the model with. Get more of them, or merge rare groups."
    return Check(
        "group sizes", False, float(sizes[smallest]), FEWEST, finding, advice, "too little data"
    )


def allowed_actions(policy: Policy, data: Trajectories) -> Check:
    """Every figure is for the policy as held to the allowed actions, and not as it was written."""
    schema, wished = data.schema, answers(policy, data, bound=False)
    broken = wished * ~data.choices * data.attended[..., None]
    if (share := float(broken.sum() / data.attended.sum())) < 1e-9:
        return Check("allowed actions", True, 0.0, 0.0, "The policy keeps to the allowed actions.")
    k = int(broken.sum((0, 1)).argmax())
    step = int(broken[..., k].sum(0).argmax())
    finding = (
        f"{share:.1%} of the policy's choices are not allowed, most often {schema.actions[k]!r}, "
        f"which needs {schema.allowed[k]!r}, and most often at step {step}."
    )
    advice = (
        "The figures are for the policy with those choices moved to the actions that are allowed. "
        "Correct the policy, or the conditions."
    )
    return Check("allowed actions", False, share, 0.0, finding, advice)


def _on_course(data: Trajectories, chosen: np.ndarray) -> np.ndarray:
    """How much each decision counts: by the chance that the policy took the action before it.

    A policy that always treats never meets someone who went untreated at the last step.
    """
    taken = data.taken[data.attended]
    agreed = np.ones(data.present.shape)
    own = np.take_along_axis(chosen, np.nan_to_num(taken).astype(int)[:, None], 1)[:, 0]
    agreed[data.attended] = np.where(np.isnan(taken), 1, own)
    return (np.c_[np.ones(len(data)), agreed[:, :-1]] * data.mass[:, None])[data.attended]


def _in_voids(
    data: Trajectories,
    violations: Sequence[PositivityViolation],
    chosen: np.ndarray,
    counts: np.ndarray,
) -> Iterator[Effect]:
    known = decisions_of(data, cells_of(data.attended))
    for violation in violations:
        share = np.average(
            chosen[:, violation.action] * holds(violation.condition, known), weights=counts
        )
        words = (
            f"{violation.words}, and {share:.1%} of the policy's choices are to do just that "
            f"(the limit is {_IN_VOID:.0%})"
        )
        yield share, np.sqrt(share * (1 - share) / len(data)), _IN_VOID, words


def overlap(
    data: Trajectories,
    care: np.ndarray,
    violations: Sequence[PositivityViolation],
    chosen: np.ndarray,
) -> Check:
    """How much of the policy's choice goes to actions that the logged care all but never took.

    `care` and `chosen` are their probabilities: (decision, action).
    """
    unsupported = care < min(_UNSUPPORTED, 0.2 / care.shape[1])
    counts = _on_course(data, chosen)
    world, stray = data.world[np.nonzero(data.attended)[0]], (chosen * unsupported).sum(1)
    effects = (
        (
            share := np.average(stray[world == g], weights=counts[world == g]),
            np.sqrt(share * (1 - share) / (data.world == g).sum()),
            0.1,
            f"{share:.1%} of the policy's choices for the group {data.schema.world_names[g]!r} "
            "were hardly ever made in such states (the limit is 10%)",
        )
        for g in np.unique(world)
    )
    return judge(
        "overlap",
        [*_in_voids(data, violations, chosen, counts), *effects],
        "What those actions do is a guess. Restrict the policy, or log more varied care.",
    )
