"""The keys under which each class is saved.

`key=attribute` saves an attribute under another name, so that a class can be changed without
changing the format.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from causalrl.data import Clock, Column, Schema
from causalrl.data.schema import in_use
from causalrl.inference.fit import Fit
from causalrl.model.summaries import Summary
from causalrl.policies.protocol import Certificate
from causalrl.policies.serving.entry import Entry
from causalrl.policies.serving.training_range import PlausibleRange, TrainingRange
from causalrl.policies.tree import Leaf
from causalrl.qlearning.basis import Basis, Expansion
from causalrl.qlearning.confident import Improvement, PosteriorQ
from causalrl.qlearning.greedy import CapacityConstraint, Convergence, Dilution
from causalrl.qlearning.learners import Network
from causalrl.qlearning.positivity import PositivityViolation
from causalrl.qlearning.support import SupportConstraint

T = TypeVar("T")

FIELDS: dict[type, str] = {
    Schema: (
        "id time has_id has_time sensitive states covariates action reward terminal layout clock "
        "stages horizon final closed payoffs endings allowed weights cluster end wide made "
        "decides kept first_stage"
    ),
    Clock: "step origin seconds months month_end irregular window weeks zone visits",
    Column: "name levels ordered spare missing",
    Fit: "method chains diagnostics problems diverged seed fitted_to shortcuts",
    Summary: "kind source start level floor presence stage",
    Basis: "centre axes low high curved knots pairs",
    Expansion: "basis weights",
    PosteriorQ: "basis weights errors bar",
    CapacityConstraint: "limits prices softness shares",
    Dilution: "share order limits",
    Improvement: "confidence probability departures",
    TrainingRange: "ranges limits entry",
    PlausibleRange: "values codes",
    Entry: "first usual late crowd closed",
    Network: "centre spread layers",
    SupportConstraint: "logits threshold voids=violations",
    PositivityViolation: "action condition words",
    Leaf: "path chances=probabilities certain share agreement used",
    Convergence: "converged changes stopped horizon simulated",
    Certificate: "budget required probability upper trivial withheld",
}


def plain(value: Any) -> Any:
    """An object of these classes as a dict of its saved attributes. Anything else is left alone."""
    if isinstance(value, tuple | list):
        return [plain(part) for part in value]
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if type(value) not in FIELDS:
        return value
    names = _attributes(type(value))
    used = in_use(value) if isinstance(value, Schema | Clock | Column) else names.values()
    return {key: plain(getattr(value, name)) for key, name in names.items() if name in used}


def _attributes(kind: type) -> dict[str, str]:
    """The attribute that each saved key stands for."""
    entries = [entry.split("=") for entry in FIELDS[kind].split()]
    return {entry[0]: entry[-1] for entry in entries}


def restored(kind: type[T], saved: Mapping[str, Any], **others: Any) -> T:
    """The object that `plain` made `saved` from. `others` are attributes that are already built."""
    names = _attributes(kind)
    found = {name: saved[key] for key, name in names.items() if key in saved}
    return kind(**found | others)


def schema_to_dict(schema: Schema) -> dict[str, Any]:
    return plain(schema) | {"columns": [plain(column) for column in schema.columns.values()]}


def schema_from_dict(saved: dict[str, Any]) -> Schema:
    columns = {column["name"]: restored(Column, column) for column in saved["columns"]}
    return restored(Schema, saved, columns=columns, clock=restored(Clock, saved["clock"]))
