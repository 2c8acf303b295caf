"""A pass over every recorded decision under the posterior's draws, in tiles that fit in memory.

If every draw for every person is too much work, the people are dealt into subsamples, and each
meets only some of the draws. Missing cells and latent nodes are imputed once for all the passes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import ledger, shortcut
from causalrl._runtime.slices import spans
from causalrl.constants.work import (
    MAX_KEPT_IMPUTATIONS,
    MAX_SUBSAMPLES,
    MAX_TILE_CELLS,
    MIN_SUBSAMPLE_DRAWS,
    MIN_SUBSAMPLE_PEOPLE,
    MIN_THREADED_IMPUTATIONS,
)
from causalrl.data import Trajectories
from causalrl.evaluation.plan import Plan, piece
from causalrl.inference.latent.imputation import complete
from causalrl.model.model import Draws
from causalrl.model.records import Records
from causalrl.policies.protocol import Policy

_IMPUTATION_COST = 5000
_LATENT_COST = 300
"""The cost of one unknown in one draw, in the units of `plan.cost`: if cells are missing, and if
only latent nodes are unknown."""

PEOPLE = "people"

Sums = dict[str, np.ndarray]
"""Sums over decisions, with draws on the first axis. Only under `PEOPLE` are people there."""


def _unknown(records: Records) -> dict[str, np.ndarray]:
    """Where each node must be imputed: (person, step), or (person,) for one at baseline."""
    model = records.model
    gaps = {node: records.gaps(node) for node in (*records.gapped, *model.latent)}
    return {node: mask[:, 0] if node in model.baseline else mask for node, mask in gaps.items()}


@dataclass(frozen=True)
class Tile:
    """Some of the draws, for some of the people: a subsample, or one task's part of one."""

    draws: Draws
    data: Trajectories
    positions: np.ndarray
    """The draws' positions among all."""
    members: np.ndarray
    """The people's positions among all."""
    met: int
    """How many draws each of the people meets in the whole pass."""
    imputed: dict[str, tuple[np.ndarray, np.ndarray]]
    """For each node, where it is unknown, and its values there in the order of people:
    (draw, unknown). If empty, the tile imputes for itself."""

    def split(self, size: int) -> Iterator[Tile]:
        """Tiles of at most `size` (draw, person) pairs, whose imputed values are views of these."""
        cells = self.data.steps * max(len(self.data.schema.states), 1)
        size = min(size, MAX_TILE_CELLS // cells)
        for who in spans(len(self.data), max(size // 10, 2)):
            data = self.data.take(who)
            for which in spans(len(self.draws), size // len(data)):
                imputed = {
                    node: (
                        mask[who],
                        values[which, mask[: who.start].sum() : mask[: who.stop].sum()],
                    )
                    for node, (mask, values) in self.imputed.items()
                }
                draws = self.draws.take(np.r_[which])  # A copy, as a view would be pickled whole.
                yield Tile(draws, data, self.positions[which], self.members[who], self.met, imputed)

    def impute(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """A draw of each node's unknown values: (draw, unknown)."""
        records = complete(self.draws, self.data, rng)
        unknown = _unknown(records)
        return {node: records.values[node].numpy()[:, unknown[node]] for node in unknown}

    def records(self, rng: np.random.Generator) -> Records:
        """The people's records, completed under each of the draws."""
        if not self.imputed:
            return complete(self.draws, self.data, rng)
        filled = {}
        for node, (mask, values) in self.imputed.items():
            table = np.full((len(values), *mask.shape), self.data.known.get(node, np.nan))
            table[:, mask] = values
            filled[node] = torch.from_numpy(table)
        return Records.of(self.draws.model, self.data, filled).derive(self.draws.parameters)


def _impute(subsamples: list[Tile], plan: Plan) -> None:
    """Fill in the subsamples' `imputed`, unless there is nothing to impute or too much to keep."""
    model = subsamples[0].draws.model
    unknown = [(x, _unknown(Records.of(model, x.data))) for x in subsamples]
    count = sum(x.met * mask.sum() for x, masks in unknown for mask in masks.values())
    if not 0 < count <= MAX_KEPT_IMPUTATIONS:
        return
    tiles: list[Tile] = []
    for subsample, masks in unknown:
        for node, mask in masks.items():
            subsample.imputed[node] = mask, np.empty((subsample.met, mask.sum()))
        tiles += subsample.split(piece(model, 0, 2))

    def fold(number: int, drawn: dict[str, np.ndarray]) -> None:
        for node, values in drawn.items():
            tiles[number].imputed[node][1][:] = values

    threads = plan.threaded(model)
    gapped = any(node not in model.latent for _, masks in unknown for node in masks)
    work = 0 if threads else count * (_IMPUTATION_COST if gapped else _LATENT_COST)
    tasks = [
        partial(x.impute, stream(plan.seed, Stream.COMPLETION, k)) for k, x in enumerate(tiles)
    ]
    plan.gather(tasks, "Imputing", work, fold, threads and count > MIN_THREADED_IMPUTATIONS)


def _subsamples(draws: Draws, data: Trajectories, count: int, plan: Plan) -> list[Tile]:
    """So many subsamples, imputed. Passes that deal the same draws and people alike share them."""
    key = id(draws), id(data), count, plan.seed
    subsamples, taken, *_ = dict(plan.kept).get(key, ([], []))
    if not subsamples:
        # Dealt in order of group and length, so that the subsamples are alike.
        order = np.lexsort((data.lengths, data.world)) if count > 1 else np.arange(len(data))
        for k, own in enumerate(np.array_split(np.arange(len(draws)), count)):
            members = order[k::count]
            subsamples.append(Tile(draws.take(own), data.take(members), own, members, len(own), {}))
        with ledger(plan.effort) as taken:
            _impute(subsamples, plan)
        if any(subsample.imputed for subsample in subsamples):
            # The draws and the data are held too, so that their ids stay their own.
            plan.kept.append((key, (subsamples, taken, draws, data)))
    shortcut(*taken)
    return subsamples


def decision_weights(data: Trajectories) -> np.ndarray:
    """Each attended decision's sampling weight, (person, step). The weights are as they were given,
    so that they are on one scale in every subset of the people."""
    return data.attended * (1.0 if data.weights is None else data.weights[:, None])


def sweep(
    measure: Callable[..., list[Sums]],
    policies: Sequence[Policy],
    draws: Draws,
    data: Trajectories,
    plan: Plan,
    label: str,
    cost: float,
    size: int,
) -> tuple[list[Sums], np.ndarray]:
    """Each policy's sums over all tiles, and the weight of the decisions: (subsample, step).

    `measure` gives each policy's sums for a tile and a generator. `cost` is that of a decision in
    one draw, and a tile holds `size` (draw, person) pairs. `pooled` turns the sums into means.
    """
    work = len(draws) * cost * data.decisions.sum()
    most = min(MAX_SUBSAMPLES, len(draws) // MIN_SUBSAMPLE_DRAWS, len(data) // MIN_SUBSAMPLE_PEOPLE)
    count = max(1, min(math.ceil(work / plan.work), most))
    if count > 1:
        shortcut(f"For {label.lower()}, each draw met 1 in {count} of the people.")
    subsamples = _subsamples(draws, data, count, plan)
    tiles = [tile for subsample in subsamples for tile in subsample.split(size)]
    totals: list[Sums] = [{} for _ in policies]

    def fold(number: int, results: list[Sums]) -> None:
        tile = tiles[number]
        for total, sums in zip(totals, results, strict=True):
            for key, values in sums.items():
                whole, rows = (data, tile.members) if key == PEOPLE else (draws, tile.positions)
                if key not in total:
                    total[key] = np.zeros((len(whole), *values.shape[1:]))
                total[key][rows] += values

    tasks = [
        partial(measure, tile, stream(plan.seed, Stream.RECORDED_HISTORIES, k))
        for k, tile in enumerate(tiles)
    ]
    plan.gather(tasks, label, work / count, fold, plan.threaded(draws.model, policies))
    return totals, np.array([decision_weights(x.data).sum(0) for x in subsamples])


def pooled(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Draws of a mean over everyone, from `sums`, (draw, ...), and `weights`, (subsample, ...).

    A draw is the mean over all subsamples, plus how far its own moved from its own mean. Who
    happens to be in a subsample then adds no spread.
    """
    weights = weights.clip(min=1e-100)
    if len(weights) == 1:
        return sums / weights[0]
    parts = np.array_split(sums, len(weights))
    moves = [
        (part - part.mean(0)) / weight * np.sqrt(len(part) / (len(part) - 1))
        for part, weight in zip(parts, weights, strict=True)
    ]
    return sum(part.mean(0) for part in parts) / weights.sum(0) + np.concatenate(moves)
