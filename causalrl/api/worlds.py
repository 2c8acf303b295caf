"""Counterfactuals as labelled arrays, and fair states as a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from causalrl.counterfactuals.walk import Moment, walk
from causalrl.data import Column, Trajectories, limits
from causalrl.errors import CausalRLError, listing
from causalrl.evaluation.plan import spans
from causalrl.inference.imputation import complete
from causalrl.policies.base import Policy, actions_of, sample_actions
from causalrl.policies.fair_states import FairStates
from causalrl.policies.transitions import fair_histories
from causalrl.policies.visit import Memory, remembered, visit_of
from causalrl.scm.model import Draws
from causalrl.seeds import stream

_PIECE = 200_000


def _rows(data: Trajectories) -> tuple[np.ndarray, np.ndarray]:
    """The times that anyone had, and each (person, step)'s place among them."""
    times = data.times.round(9)
    distinct = np.unique(times[data.followed])
    return distinct, np.searchsorted(distinct, times).clip(max=len(distinct) - 1)


def _settings(draws: Draws, data: Trajectories, do: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Each intervention as (person, step) numbers, with NaN where the node is left alone."""
    model, schema, forced = draws.model, data.schema, {}
    nodes = [
        n
        for n in (*model.fixed, *model.baseline, *model.states, schema.action, *model.outcomes)
        if n
    ]
    for node, value in do.items():
        if node not in nodes:
            raise CausalRLError(
                f"Cannot set {node!r}. Choose from {listing(nodes, 30)}; the attributes "
                "already take "
                "every value, one in each world."
            )
        column = schema.columns.get(node, Column(node))
        labels = value.values() if isinstance(value, Mapping) else [value]
        if any(np.ndim(label) or np.isnan(column.encode_one(label)) for label in labels):
            raise CausalRLError(
                f"Set {node!r} to one value that is not blank, or to a dict from times to values."
            )
        if not isinstance(value, Mapping):
            forced[node] = np.full(data.present.shape, column.encode_one(value))
            continue
        if node in (*model.fixed, *model.baseline):
            raise CausalRLError(
                f"{node!r} is fixed at baseline, so it takes one value, not one for each time."
            )
        forced[node] = np.full(data.present.shape, np.nan)
        late = schema.clock.step * (schema.layout == "outcome" and node in schema.events)
        for time, label in value.items():
            then = (
                np.isclose(data.times + late, schema.clock.read_one(time), 0, 1e-6) & data.followed
            )
            if not then.any():
                raise CausalRLError(
                    f"Cannot set {node!r} at {time!r}: nobody was followed at that time."
                )
            forced[node][then] = column.encode_one(label)
    return forced


class _Chooser:
    """Lets a policy act in each world on that world's own history, with one dice roll for all."""

    def __init__(
        self, policy: Policy, data: Trajectories, draws: int, rng: np.random.Generator
    ) -> None:
        self.policy, self.data, self.draws, self.rng = policy, data, draws, rng
        self.memory: Memory = None

    def __call__(self, moment: Moment) -> Tensor:
        scene, people = moment.scene, len(moment.people)
        visit = visit_of(scene, moment.step, self.data.ids[moment.people], self.draws, others=True)
        kept = None if moment.kept is None else np.tile(moment.kept, self.draws * scene.slots)
        probabilities, self.memory = self.policy._ask(visit, remembered(self.memory, kept))
        shaped = probabilities.reshape(self.draws, scene.slots, people, -1)
        return torch.from_numpy(sample_actions(shaped, self.rng.random((self.draws, 1, people))))


def counterfactuals(
    draws: Draws, data: Trajectories, do: Mapping[str, Any], policy: Policy | None, seed: int
) -> xr.Dataset:
    model, schema, (times, place) = draws.model, data.schema, _rows(data)
    if policy is not None and actions_of(schema) and schema.action in do:
        raise CausalRLError("Give a policy or set the action, not both.")
    forced = _settings(draws, data, do)
    acting = [str(schema.action)] * (policy is not None or schema.action in forced)
    varying, constant = [*schema.states, *acting, *model.outcomes], list(model.baseline)
    dims = ["draw", "world", "id", "time"]
    if taken := [name for name in (*varying, *constant) if name in dims]:
        raise CausalRLError(
            f"Rename the column {listing(taken)}: the result has a dimension of that name."
        )
    shape = len(draws), schema.worlds, len(data), len(times)
    if (cells := np.prod(shape, dtype=float) * len(varying)) > limits.CELLS:
        raise CausalRLError(
            f"These counterfactuals have {cells:,.0f} cells, and the limit is "
            f"{limits.CELLS:,}. Take "
            "them in parts: fewer people with data.take(slice(0, 1000)), or fewer draws with "
            "draws=. An audit needs no such array."
        )
    arrays = {name: np.full(shape, np.nan) for name in varying} | {
        name: np.zeros(shape[:3]) for name in constant
    }
    rng = stream(seed, 8)
    for which in spans(len(draws), _PIECE // (len(data) * schema.worlds)):
        some = draws.take(which)
        choose = None if policy is None else _Chooser(policy, data, len(some), rng)
        for moment in walk(some, complete(some, data, rng), rng, forced=forced, choose=choose):
            step, people = moment.step, moment.people
            for name in constant if step == 0 else ():
                arrays[name][which] = moment.scene.worlds(name)
            for name in varying:
                late = int(schema.layout == "outcome" and name not in schema.states)
                shown = np.ones(len(people), bool)
                if name not in schema.states:
                    shown = data.decisions[people, step] & (step + late < data.lengths[people])
                if shown.any():
                    who = people[shown]
                    arrays[name][which][:, :, who, place[who, step + late]] = moment.scene.worlds(
                        name
                    )[..., shown]
    labels = (
        np.arange(len(draws)),
        list(schema.world_names),
        np.array(data.ids),
        schema.clock.label(times),
    )
    variables = {
        name: (
            dims[: x.ndim],
            schema.columns[name].decode(x)
            if name in schema.columns and schema.columns[name].levels
            else x,
        )
        for name, x in arrays.items()
    }
    group = ("id", np.array(schema.world_names)[data.world])
    extra = {} if "own_world" in variables else {"own_world": group}
    return xr.Dataset(variables, dict(zip(dims, labels, strict=True)) | extra)


def fair_table(frozen: Draws, data: Trajectories, seed: int) -> pd.DataFrame:
    """A row for each step, in the decision layout, indexed by (person, step) positions."""
    rng, schema = stream(seed, 9), data.schema
    fair = FairStates.of(frozen, data, rng)
    sampled, (person, step) = fair_histories(fair, data, 1, rng), np.nonzero(data.followed)
    columns: dict[str, Any] = {schema.id: data.ids[person]}
    if schema.has_time:
        columns[schema.time] = schema.clock.label(data.times[person, step])
    columns = columns | {
        name: values
        for name, values in zip(fair.names(), sampled.features[:, 0, person, step], strict=True)
        if name not in columns
    }
    decided = data.decisions[person, step]
    if schema.action:
        columns[schema.action] = schema.columns[schema.action].decode(
            data.values[schema.action][person, step]
        )
    if frozen.model.has_reward:
        columns["fair_reward"] = np.where(decided, sampled.reward[0, person, step], np.nan)
    if schema.terminal:
        columns[schema.terminal] = np.where(
            decided, data.values[schema.terminal][person, step], np.nan
        )
    return pd.DataFrame(columns, pd.MultiIndex.from_arrays([person, step]))
