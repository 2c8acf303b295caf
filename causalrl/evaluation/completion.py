"""Missing cells and latent traits under each draw, imputed once for all the passes of an audit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from causalrl._runtime.parallel import spans
from causalrl._runtime.seeds import Stream, stream
from causalrl.data import Trajectories
from causalrl.evaluation.plan import Plan, Task, piece
from causalrl.inference.latent.imputation import complete
from causalrl.model.model import Draws, Model
from causalrl.model.records import Records

MOST_KEPT = 10_000_000
"""With more unknowns than this over all draws, each pass imputes for itself."""
_COST = 5000  # That of one unknown in one draw, in the units of `plan.cost`.
_MANY = 500_000  # With fewer, the steps are so small that threads would only wait for each other.


def unknowns(model: Model, data: Trajectories) -> dict[str, np.ndarray]:
    """Where each node must be imputed: (person, step), or (person,) for a trait."""
    records = Records.of(model, data)
    gaps = {node: records.gaps(node) for node in records.gapped}
    return gaps | {trait: np.ones(len(data), bool) for trait in model.traits}


@dataclass(frozen=True)
class Completion:
    """Only the unknowns are held, in the order of people: (draw, unknown)."""

    masks: Mapping[str, np.ndarray]
    values: Mapping[str, np.ndarray]

    def span(self, node: str, people: slice) -> slice:
        mask = self.masks[node]
        return slice(int(mask[: people.start].sum()), int(mask[: people.stop].sum()))

    def take(self, draws: slice, people: slice) -> Completion:
        values = {node: x[draws, self.span(node, people)] for node, x in self.values.items()}
        return Completion({node: x[people] for node, x in self.masks.items()}, values)

    def records(self, draws: Draws, data: Trajectories) -> Records:
        filled = {}
        for node, mask in self.masks.items():
            table = np.empty((len(draws), *mask.shape))
            table[:] = data.known.get(node, np.nan)
            table[:, mask] = self.values[node]
            filled[node] = torch.from_numpy(table)
        return Records.of(draws.model, data, filled).derive(draws.parameters)


def _imputed(
    draws: Draws, data: Trajectories, masks: Mapping[str, np.ndarray], seed: tuple[int, ...]
) -> dict[str, np.ndarray]:
    values = complete(draws, data, stream(*seed)).values
    return {node: values[node].numpy()[:, mask] for node, mask in masks.items()}


def completions(parts: list[tuple[Draws, Trajectories]], plan: Plan) -> list[Completion]:
    """One for each set of draws and its people."""
    found, places, tasks = [], [], list[Task]()
    for draws, data in parts:
        masks = unknowns(draws.model, data)
        empty = {node: np.empty((len(draws), mask.sum())) for node, mask in masks.items()}
        found.append(whole := Completion(masks, empty))
        size = min(piece(draws.model, 0, 2), 20_000_000 // (data.steps * len(draws.model.states)))
        for who in spans(len(data), max(size // 10, 2)):
            people = data.take(who)
            for which in spans(len(draws), size // len(people)):
                places.append(part := whole.take(which, who))
                seed = plan.seed, Stream.COMPLETION, len(tasks)
                tasks.append(partial(_imputed, draws.take(which), people, part.masks, seed))

    def fold(number: int, values: Mapping[str, np.ndarray]) -> None:
        for node, x in values.items():
            places[number].values[node][:] = x

    count = sum(x.size for one in found for x in one.values.values())
    threaded = plan.threaded(parts[0][0].model)
    work = 0 if threaded else _COST * count
    plan.gather(tasks, "Imputing", work, fold, threaded and count > _MANY)
    return found
