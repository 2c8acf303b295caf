"""One person's factual and counterfactual histories, and the policy's decisions in each."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from causalrl._runtime.names import apart
from causalrl._runtime.seeds import Stream, stream
from causalrl.auditing.findings import PolicyAudit
from causalrl.data import Schema, Trajectories
from causalrl.engine.prescriptions import mean_dose
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.errors import DataError
from causalrl.evaluation.observed.group_metrics import MEAN_DOSE
from causalrl.inference.latent.imputation import retrace
from causalrl.policies.runner import PolicyRunner, reads_outcomes


def story_column(state: str) -> str:
    """A state's column in a story, whose own columns it must not hide."""
    taken = state in ("factual", "logged action", MEAN_DOSE) or (
        state.startswith("p(") and state.endswith(")")
    )
    return state + "_" if taken else state


def story_worlds(schema: Schema) -> tuple:
    """The names of a story's worlds. If the real one is none of those compared, it comes last."""
    return (*schema.world_names, "as recorded") if schema.graded else schema.world_names


def records_of(data: Trajectories, person: Any) -> Trajectories:
    """The records of the person with this id."""
    ids = data.ids.tolist()
    if person not in ids:
        raise DataError(
            f"Nobody in the audited data has the id {person!r}. See by_person for the ids."
        )
    return data.take(ids.index(person))


def story(audit: PolicyAudit, person: Any) -> pd.DataFrame:
    """A row for each of a person's steps in each world: their typical states over the draws, the
    policy's mean probabilities or dose, and the recorded action."""
    data = records_of(audit.context.data, person)
    schema = data.schema
    draws = audit.context.fit.audited
    layers = retrace(draws, data, stream(audit.context.plan.seed, Stream.STORY))
    worlds = Worlds.of(draws, data)
    runner = PolicyRunner([audit._asked], data)
    outcomes = reads_outcomes([audit._asked], draws.model)
    names = story_worlds(schema)
    tables = []
    for step in run(worlds, layers, data.decisions.sum(1), outcomes=outcomes):
        columns = {
            "factual": np.arange(len(names)) == (schema.worlds if schema.graded else data.world)
        }
        for state in schema.states:
            column = schema.columns[state]
            values = worlds.remembered((state, 0), worlds.everywhere(state, absent=0).numpy())[
                ..., 0
            ]
            typical = stats.mode(values).mode if column.levels else values.mean(0)
            # The policy was not shown a missing state in any world, so neither is the reader.
            columns[story_column(state)] = column.decode(typical + 0 * data.values[state][0, step])
        (everywhere,) = runner.everywhere(worlds, exact=True)
        if schema.graded:
            everywhere = runner.after_real(worlds, 0, everywhere).roll(-1, 2)
        answers = everywhere.numpy()[..., 0]
        if schema.dosed:
            columns[MEAN_DOSE] = mean_dose(np.moveaxis(answers, 0, -1)).mean(0)
        else:
            for action, by_world in zip(schema.actions, answers.mean(1), strict=True):
                columns[f"p({action})"] = by_world
        taken = data.taken[:, step].repeat(len(names))
        columns["logged action"] = schema.action_column.decode(taken)
        keys = schema.clock.label(data.times[:, step]), names
        index = pd.MultiIndex.from_product(keys, names=[apart(schema.time, ["world"]), "world"])
        tables.append(pd.DataFrame(columns, index))
    if not tables:
        raise DataError(f"The person {person!r} faced no decision.")
    return pd.concat(tables)
