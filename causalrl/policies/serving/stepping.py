"""A learnt policy's `step`: one visit for many people, who may be at different steps."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from causalrl.errors import DataError, listing
from causalrl.policies.serving.gaps import Gap
from causalrl.policies.serving.request import Request
from causalrl.policies.serving.server import Server
from causalrl.policies.visit import Memory, Visit, checked_memory, remembered


def answer_step(
    server: Server,
    now: pd.DataFrame,
    previous_action: pd.Series | None,
    memory: Memory,
    request: Request,
) -> tuple[pd.DataFrame, Memory]:
    """The probabilities for each row of `now`, and the next memory."""
    schema = server.schema
    visit = Visit.read(schema, now, previous_action)
    memory = checked_memory(memory, len(now))
    # Numbers, and not text, so that a wrapper can treat all of a memory alike.
    owner = {"policy": np.full(len(now), zlib.crc32(server.mark.encode())), "group": visit.world}
    on_row = standing = np.full(len(now), np.nan)
    if memory is None:
        visit, gaps = visit.after(None)
        steps = np.zeros(len(now), int)
    else:
        _check_owner(memory, owner)
        before = memory.pop("time")
        if schema.counted and schema.time not in now:
            visit = replace(visit, time=before + schema.clock.step)
        visit, gaps = visit.after(before)
        steps = memory.pop("step") + gaps
        if schema.decides:
            standing = memory.pop("standing")
        if schema.layout == "outcome" and schema.action in now:
            on_row = schema.action_column.encode(now[schema.action])
    table = np.zeros((len(now), len(schema.actions)))
    after: dict[str, np.ndarray] = {}
    turns = pd.DataFrame({"step": steps, "gap": gaps}).groupby(["step", "gap"]).indices
    for (step, gap), rows in turns.items():
        some = replace(visit.take(rows), step=int(step))
        past = remembered(memory, rows) or None
        way = Gap(int(gap), on_row[rows], standing[rows])
        some, table[rows], kept = server.answer(some, way, past, request)
        if schema.decides:
            kept = {**(kept or {}), "standing": some.previous_action}
        for key, x in (kept or {}).items():
            after.setdefault(key, np.zeros((len(now), *x.shape[1:]), x.dtype))[rows] = x
    after |= {"step": steps, "time": visit.time, **owner}
    return pd.DataFrame(table, now.index, list(schema.actions)), after


def _check_owner(memory: dict[str, np.ndarray], owner: Mapping[str, np.ndarray]) -> None:
    """Take out the marks of whose memory it is. Another's would give a wrong fair state."""
    if not {"step", "time", *owner} <= set(memory):
        raise DataError("This is not a memory from this policy's `step`. Pass the last one.")
    if (memory.pop("policy") != owner["policy"]).any():
        raise DataError("This memory comes from another policy. Keep one for each policy.")
    if len(rows := np.flatnonzero(memory.pop("group") != owner["group"])):
        raise DataError(
            f"The rows {listing(rows.tolist(), 3)} are of another group than their memory. Give "
            "`now` and the memory's arrays the same people, in the same order."
        )
