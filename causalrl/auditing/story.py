"""One person's factual and counterfactual histories, and the policy's decisions in each."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from causalrl._runtime.names import apart
from causalrl._runtime.seeds import Stream, stream
from causalrl.auditing.findings import PolicyAudit
from causalrl.data import Trajectories
from causalrl.engine.step import run
from causalrl.engine.worlds import Worlds
from causalrl.errors import DataError
from causalrl.inference.latent.imputation import retrace
from causalrl.policies.runner import PolicyRunner, reads_outcomes


def story_column(state: str) -> str:
    """A state's column in a story, which has some of its own."""
    own = state in ("factual", "logged action") or (state.startswith("p(") and state.endswith(")"))
    return state + "_" if own else state


def records_of(data: Trajectories, person: Any) -> Trajectories:
    matches = [k for k, id in enumerate(data.ids.tolist()) if id == person]
    if not matches:
        raise DataError(
            f"Nobody in the audited data has the id {person!r}. See by_person for the ids."
        )
    return data.take(matches[:1])


def story(findings: PolicyAudit, person: Any) -> pd.DataFrame:
    context, policy = findings.context, findings._asked
    data, draws = records_of(context.data, person), context.fit.audited
    rng, schema = stream(context.plan.seed, Stream.STORY), data.schema
    worlds, asked, steps = Worlds.of(draws, data), PolicyRunner([policy], data), []
    outcomes = reads_outcomes([policy], draws.model)
    for step in run(worlds, retrace(draws, data, rng), data.decisions.sum(1), outcomes=outcomes):
        probabilities = asked.everywhere(worlds)[0].numpy().mean(1)[..., 0]
        columns: dict[str, Any] = {"factual": np.arange(schema.worlds) == data.world[0]}
        for state in schema.states:
            values = worlds.everywhere(state, absent=0)[..., 0].numpy()
            column = schema.columns[state]
            typical = (
                values.mean(0)
                if column.levels is None
                else [np.bincount(x.astype(int)).argmax() for x in values.T]
            )
            # The policy was not shown a missing state in any world, so neither is the reader.
            columns[story_column(state)] = column.decode(typical + 0 * data.values[state][0, step])
        columns |= {
            f"p({action})": chance
            for action, chance in zip(schema.actions, probabilities, strict=True)
        }
        taken = np.full(schema.worlds, data.taken[0, step])
        columns["logged action"] = schema.action_column.decode(taken)
        keys = [schema.clock.label(data.times[:, step]), schema.world_names]
        steps.append(
            pd.DataFrame(
                columns,
                pd.MultiIndex.from_product(keys, names=[apart(schema.time, ["world"]), "world"]),
            )
        )
    if not steps:
        raise DataError(f"The person {person!r} faced no decision.")
    return pd.concat(steps)
