"""One person's factual and counterfactual histories, and the policy's decisions in each."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch

from causalrl.counterfactuals.step import in_order
from causalrl.counterfactuals.walk import walk
from causalrl.errors import DataError
from causalrl.evaluation.audit import Findings, audit_draws
from causalrl.inference.imputation import complete
from causalrl.policies.visit import visit_of, visits
from causalrl.seeds import stream


def story(findings: Findings, person: Any) -> pd.DataFrame:
    setting, policy = findings.setting, findings.policy
    matches = [k for k, id in enumerate(setting.data.ids.tolist()) if id == person]
    if not matches:
        raise DataError(
            f"Nobody in the audited data has the id {person!r}. See by_person for the ids."
        )
    data, draws = setting.data.take(matches), audit_draws(setting.fit)
    rng, schema = stream(setting.plan.seed, 13), data.schema
    real = imagined = None
    steps = []
    moments = walk(draws, complete(draws, data, rng), rng, outcomes=False)
    for moment, (_, _, recorded) in zip(moments, visits(data), strict=True):
        if not data.decisions[0, moment.step]:
            break
        scene = moment.scene
        own, real = policy._ask(recorded, real)
        others, imagined = policy._ask(
            visit_of(scene, moment.step, data.ids, len(draws), others=True, like=recorded), imagined
        )
        mean = others.T.reshape(-1, len(draws), scene.slots, 1).mean(1)
        chances = in_order(torch.tensor(own.T)[..., None], torch.tensor(mean), scene.world)[
            ..., 0
        ].numpy()
        columns: dict[str, Any] = {"factual": np.arange(schema.worlds) == data.world[0]}
        for state in schema.states:
            values, column = scene.worlds(state)[..., 0].numpy(), schema.columns[state]
            typical = (
                values.mean(0)
                if column.levels is None
                else [np.bincount(x.astype(int)).argmax() for x in values.T]
            )
            # The policy was not shown a missing state in any world, so neither is the reader.
            columns[state] = column.decode(typical + 0 * recorded.values[state])
        columns |= {
            f"p({action})": chance for action, chance in zip(schema.actions, chances, strict=True)
        }
        taken = np.full(schema.worlds, data.values[str(schema.action)][0, moment.step])
        columns["logged action"] = schema.columns[str(schema.action)].decode(taken)
        keys = [schema.clock.label(recorded.time), schema.world_names]
        steps.append(
            pd.DataFrame(columns, pd.MultiIndex.from_product(keys, names=[schema.time, "world"]))
        )
    if not steps:
        raise DataError(f"The person {person!r} faced no decision.")
    return pd.concat(steps)
