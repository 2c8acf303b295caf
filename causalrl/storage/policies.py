"""Trained policies as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from causalrl.data import Schema
from causalrl.model.nodes import Parent
from causalrl.model.specification import Specification
from causalrl.policies.fair_states import FairStates
from causalrl.policies.preprocessor import ObservedStates
from causalrl.policies.protocol import Certificate, unsaveable
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.serving.entry import Entry
from causalrl.policies.serving.training_range import PlausibleRange, TrainingRange
from causalrl.policies.source import Source
from causalrl.policies.tree import Leaf, Tree
from causalrl.policies.tree_view import View
from causalrl.qlearning.basis import Basis, Expansion
from causalrl.qlearning.confident import Confident, Improvement, PosteriorQ
from causalrl.qlearning.greedy import CapacityConstraint, Convergence, Dilution, Greedy, QModel
from causalrl.qlearning.learners import Network
from causalrl.qlearning.positivity import PositivityViolation
from causalrl.qlearning.smooth import Smooth
from causalrl.qlearning.support import SupportConstraint
from causalrl.storage.fields import plain, restored, schema_from_dict, schema_to_dict
from causalrl.storage.models import centre_from_dict, centre_to_dict

Saveable = Greedy | ConstantPolicy | Tree


def _fair_to_dict(fair: FairStates) -> dict[str, Any]:
    return {
        "fair": centre_to_dict(fair.frozen),
        "noise": fair.noise,
        "guesses": fair.guesses,
        "inputs": fair.inputs,
        "stages": fair.stages,
        "with_care": fair.with_care,
    }


def _critic_to_dict(critic: QModel) -> dict[str, Any]:
    source = critic.encoder
    if isinstance(source, FairStates):
        states = _fair_to_dict(source)
    elif isinstance(source, ObservedStates):
        states = {"aware": source.aware, "typical": source.typical, "stages": source.stages}
    else:
        raise unsaveable("This policy's preprocessor")
    if not isinstance(critic.q, Expansion | Network):
        raise unsaveable("This policy's Q function")
    parts = {name: plain(getattr(critic, name)) for name in ("q", "later", "guard", "convergence")}
    return {"states": states, **parts}


def _expansion(saved: Mapping[str, Any]) -> Expansion:
    kind = PosteriorQ if "errors" in saved else Expansion
    return restored(kind, saved, basis=restored(Basis, saved["basis"]))


def _q(saved: Mapping[str, Any]) -> Expansion | Network:
    return _expansion(saved) if "basis" in saved else restored(Network, saved)


def _guard(saved: Mapping[str, Any]) -> SupportConstraint:
    violations = tuple(
        restored(PositivityViolation, violation) for violation in saved.get("voids", ())
    )
    return SupportConstraint(
        saved["logits"] and _expansion(saved["logits"]), saved["threshold"], violations
    )


def _training_range(saved: Mapping[str, Any]) -> TrainingRange:
    limits = {name: restored(PlausibleRange, x) for name, x in saved["limits"].items()}
    return TrainingRange(
        saved["ranges"], limits, saved["entry"] and restored(Entry, saved["entry"])
    )


def _fair_states(saved: Mapping[str, Any], spec: Specification | None) -> FairStates:
    frozen = centre_from_dict(saved["fair"], spec)
    inputs = tuple(Parent(*x) for x in saved["inputs"])
    stages, care = tuple(saved["stages"]), saved.get("with_care", False)
    return FairStates(frozen, saved["noise"], saved["guesses"], inputs, stages, care)


def _critic_from_dict(
    saved: Mapping[str, Any], schema: Schema, spec: Specification | None
) -> QModel:
    states, guard = saved["states"], saved["guard"]
    return QModel(
        _fair_states(states, spec) if "fair" in states else ObservedStates(schema, **states),
        _q(saved["q"]),
        guard and _guard(guard),
        restored(Convergence, saved["convergence"]),
        [_q(one) for one in saved.get("later", ())],
    )


def policy_to_dict(policy: Saveable) -> dict[str, Any]:
    saved: dict[str, Any] = {"kind": "policy", "schema": schema_to_dict(policy.schema)}
    saved["certificate"] = plain(policy.certificate)
    if isinstance(policy, ConstantPolicy):
        return saved | {"probabilities": policy.probabilities}
    saved["familiar"] = plain(policy._training_range)
    saved["source"] = policy._source and policy._source.digest
    if isinstance(policy, Tree):
        view = policy._view
        saved |= {"states": _fair_to_dict(view.fair), "world": view.world} if view.fair else {}
        return saved | {"leaves": plain(policy._leaves), "typical": view.typical}
    q_models = [_critic_to_dict(critic) for critic in policy.q_models]
    own = {Smooth: ["network"], Confident: ["caution", "reach", "improvement"]}
    names = [name for kind in own if isinstance(policy, kind) for name in own[kind]]
    names += ["shortcuts", "dilution"]
    saved["ration"] = plain(policy.capacity_constraint)
    saved |= {name: plain(getattr(policy, name)) for name in names}
    return saved | {"critics": q_models, "weights": policy.weights, "bonus": policy.bonus}


def policy_from_dict(saved: Mapping[str, Any], spec: Specification | None) -> Saveable:
    schema = schema_from_dict(saved["schema"])
    certificate = saved["certificate"] and restored(Certificate, saved["certificate"])
    if "probabilities" in saved:
        return ConstantPolicy(schema, saved["probabilities"], certificate)
    familiar = _training_range(saved["familiar"]) if saved.get("familiar") else None
    source = Source(saved["source"]) if saved.get("source") else None
    if "leaves" in saved:
        leaves = tuple(restored(Leaf, leaf) for leaf in saved["leaves"])
        fair = _fair_states(saved["states"], spec) if "states" in saved else None
        view = View(saved["typical"], fair, saved.get("world"))
        return Tree(schema, leaves, view, familiar, source)
    q_models = tuple(_critic_from_dict(critic, schema, spec) for critic in saved["critics"])
    shortcuts = tuple(saved.get("shortcuts", ()))
    capacity_constraint = (
        restored(CapacityConstraint, saved["ration"]) if saved.get("ration") else None
    )
    parts = (
        schema,
        q_models,
        saved["weights"],
        saved["bonus"],
        certificate,
        shortcuts,
        capacity_constraint,
    )
    dilution = restored(Dilution, saved["dilution"]) if saved.get("dilution") else None
    more: dict[str, Any] = {"dilution": dilution, "_training_range": familiar, "_source": source}
    if "network" in saved:
        return Smooth(*parts, restored(Network, saved["network"]), **more)
    if "caution" in saved:
        own = saved["caution"], saved["reach"], restored(Improvement, saved["improvement"])
        return Confident(*parts, *own, **more)
    return Greedy(*parts, **more)
