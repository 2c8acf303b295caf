"""A policy's answers to a table of people's whole histories."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from causalrl.data import Schema, Trajectories, histories
from causalrl.data.ingest.tidying import as_visits
from causalrl.policies.serving.gaps import Ask
from causalrl.policies.serving.gate import Gate
from causalrl.policies.serving.request import Request
from causalrl.policies.visit import Memory, Visit, along_records


def long_rows(frame: pd.DataFrame | Trajectories, schema: Schema) -> pd.DataFrame:
    """A row for each person and visit."""
    if isinstance(frame, Trajectories):
        frame = frame.to_frame(schema.layout)
    return as_visits(frame, schema)


def along_table(ask: Ask, data: Trajectories, width: int) -> np.ndarray:
    """The answers to recorded histories: (person, step, action)."""
    table = np.zeros((*data.present.shape, width))
    for step, people, probabilities, _ in along_records(ask, data):
        table[people, step] = probabilities
    return table


def answer_table(
    gate: Gate, ask: Ask, frame: pd.DataFrame | Trajectories, request: Request
) -> pd.DataFrame:
    """`Policy.action_probabilities`."""
    schema = gate.schema
    frame = long_rows(frame, schema)
    data, person, step = histories(frame, schema)
    untimed = schema.counted and schema.time not in (*frame.columns, *frame.index.names)

    def answer(visit: Visit, memory: Memory) -> tuple[np.ndarray, Memory]:
        probabilities, memory = ask(visit, memory)
        return np.where(visit.actionless[:, None], np.nan, probabilities), memory

    with gate.admit_records(data, replace(request, untimed=untimed)).under_way():
        table = along_table(answer, data, len(schema.actions))
    keys = {
        schema.id: data.ids[person],
        schema.time: schema.clock.label(data.times[person, step]),
    }
    keys |= {name: frame[name].array for name in keys if name in frame}
    index = pd.MultiIndex.from_arrays(list(keys.values()), names=list(keys))
    return pd.DataFrame(table[person, step], index, list(schema.actions))
