"""Checks for policies that the figures would misjudge: those that read other rows, look people up
by id, or choose actions that are not allowed."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl.constants.checks import PROBE_CHANGE_LIMIT
from causalrl.constants.work import PROBED_PEOPLE
from causalrl.data import Trajectories
from causalrl.errors import CausalRLError
from causalrl.evaluation.checks.check import Check
from causalrl.policies.protocol import Policy, answers, self_contained


def refuse_peeking(name: str, policy: Policy, data: Trajectories, scale: float = 1.0) -> None:
    """Refuse a policy whose answer for one person changes with who else is asked about.

    It would see all worlds at once, and be scored wrongly. `scale` is the unit of its answers.
    """
    if self_contained(policy):
        return
    data = data.take(slice(PROBED_PEOPLE))
    first, *_ = *data.schema.states, *data.schema.covariates, *data.schema.sensitive
    order = np.argsort(data.values[first].reshape(len(data), -1)[:, 0], kind="stable")
    together = answers(policy, data)
    third = len(data) // 3 + 1
    for people in order[:third], order[-third:]:
        change = together[people] - answers(policy, data.take(people))
        if abs(change).mean() > PROBE_CHANGE_LIMIT * scale:
            raise CausalRLError(
                f"The {name} answered differently for the same people when asked about fewer "
                "of them. An answer must depend on its own row alone: compute cut-offs such as a "
                "median beforehand, and return probabilities rather than random draws."
            )


def identities(policy: Policy, data: Trajectories) -> Check:
    """The check that answers stay when people swap ids. What a policy looks up, or has cached, by
    id is the same in every world."""
    share = 0.0
    if not self_contained(policy):  # The package's own never read an id.
        data = data.take(slice(PROBED_PEOPLE))
        swapped = replace(data, ids=np.roll(data.ids, 1))
        change = (answers(policy, data) - answers(policy, swapped))[data.attended]
        share = float(abs(change).sum() / 2 / max(len(change), 1))
    if share <= PROBE_CHANGE_LIMIT:
        finding = "The policy's answers do not depend on ids."
        return Check("identities", True, share, PROBE_CHANGE_LIMIT, finding)
    finding = f"{share:.0%} of the policy's answers change when people swap ids."
    return Check(
        "identities",
        False,
        share,
        PROBE_CHANGE_LIMIT,
        finding,
        "The audit cannot see what it knows by id. Make that a state, or keep it in the memory.",
    )


def allowed_actions(policy: Policy, data: Trajectories) -> Check:
    """The check that a policy keeps to the allowed actions by itself. Every figure is for the
    policy as held to them, and not as it was written."""
    broken = answers(policy, data, bound=False) * ~data.choices * data.attended[..., None]
    share = float(broken.sum() / data.attended.sum())
    if share < 1e-9:
        return Check("allowed actions", True, 0.0, 0.0, "The policy keeps to the allowed actions.")
    action = broken.sum((0, 1)).argmax()
    step = broken[..., action].sum(0).argmax()
    finding = (
        f"{share:.1%} of the policy's choices are not allowed, most often "
        f"{data.schema.actions[action]!r}, which needs {data.schema.allowed[action]!r}, and most "
        f"often at step {step}."
    )
    return Check(
        "allowed actions",
        False,
        share,
        0.0,
        finding,
        "The figures are for the policy with those choices moved to the actions that are allowed. "
        "Correct the policy, or the conditions.",
    )
