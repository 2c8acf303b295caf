"""Trained policies as plain data."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from causalrl import archive
from causalrl.data import Schema
from causalrl.errors import CausalRLError
from causalrl.inference.storage import centre_from_dict, centre_to_dict
from causalrl.policies.base import Certificate, Lottery, Policy
from causalrl.policies.basis import Basis, Expansion
from causalrl.policies.fair_states import FairStates
from causalrl.policies.greedy import Convergence, Critic, Greedy
from causalrl.policies.learners import Network
from causalrl.policies.preprocessor import Observed
from causalrl.policies.support import Guard
from causalrl.scm.specification import Specification


def _unsaveable(what: str) -> CausalRLError:
    return CausalRLError(
        f"{what} is code, and saved files hold none. Keep it in a module of your own, or train "
        "with the default or the neural Q function on fair, unaware or full states."
    )


def _critic_to_dict(critic: Critic) -> dict[str, Any]:
    source, states = critic.preprocessor, dict[str, Any]()
    if isinstance(source, FairStates):
        states = {
            "fair": centre_to_dict(source.frozen),
            "noise": source.noise,
            "guesses": source.guesses,
        }
    elif isinstance(source, Observed):
        states = {"aware": source.aware, "typical": source.typical}
    else:
        raise _unsaveable("This policy's preprocessor")
    if not isinstance(critic.q, Expansion | Network):
        raise _unsaveable("This policy's Q function")
    guard = critic.guard and asdict(critic.guard)
    return {
        "states": states,
        "q": asdict(critic.q),
        "guard": guard,
        "convergence": asdict(critic.convergence),
    }


def _expansion(saved: Mapping[str, Any]) -> Expansion:
    return Expansion(Basis(**saved["basis"]), saved["weights"])


def _critic_from_dict(
    saved: Mapping[str, Any], schema: Schema, spec: Specification | None
) -> Critic:
    states, guard = saved["states"], saved["guard"]
    return Critic(
        FairStates(centre_from_dict(states["fair"], spec), states["noise"], states["guesses"])
        if "fair" in states
        else Observed(schema, **states),
        _expansion(saved["q"]) if "basis" in saved["q"] else Network(**saved["q"]),
        guard and Guard(_expansion(guard["logits"]), guard["threshold"]),
        Convergence(**saved["convergence"]),
    )


def save_policy(policy: Policy, path: str | os.PathLike[str]) -> None:
    if isinstance(policy, Greedy):
        critics = [_critic_to_dict(critic) for critic in policy.critics]
        body: dict[str, Any] = {
            "critics": critics,
            "weights": policy.weights,
            "bonus": policy.bonus,
        }
    elif isinstance(policy, Lottery):
        body = {"probabilities": policy.probabilities}
    else:
        raise _unsaveable("This policy")
    certificate = policy.certificate and asdict(policy.certificate)
    archive.write(
        {"kind": "policy", "schema": policy.schema.to_dict(), "certificate": certificate, **body},
        path,
    )


def policy_from_dict(saved: Mapping[str, Any], spec: Specification | None) -> Policy:
    schema = Schema.from_dict(saved["schema"])
    certificate = saved["certificate"] and Certificate(**saved["certificate"])
    if "probabilities" in saved:
        return Lottery(schema, saved["probabilities"], certificate)
    critics = tuple(_critic_from_dict(critic, schema, spec) for critic in saved["critics"])
    return Greedy(schema, critics, saved["weights"], saved["bonus"], certificate)
