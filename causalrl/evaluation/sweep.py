"""A pass over every recorded decision under the posterior's draws, in pieces that fit in memory.

If every draw for every person is too much work, each subsample of people meets only some draws.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from causalrl._runtime.parallel import spans
from causalrl._runtime.seeds import Stream
from causalrl._runtime.shortcuts import ledger, shortcut
from causalrl.data import Trajectories
from causalrl.evaluation.completion import MOST_KEPT, Completion, completions, unknowns
from causalrl.evaluation.plan import Plan, Task
from causalrl.inference.latent.imputation import complete
from causalrl.model.model import Draws
from causalrl.model.records import Records

_MOST_SUBSAMPLES, _FEWEST_PEOPLE = 20, 60
_TINY = 1e-100
PEOPLE = "people"

Sums = dict[str, np.ndarray]
"""Over some people's decisions, with draws on the first axis. Those under `PEOPLE` are over the
draws, with people on the first axis."""

Piece = Callable[[Draws, np.ndarray, Records, np.random.Generator], list[Sums]]
"""From some draws, their positions among all, and some completed records, to each policy's sums."""


def weights_of(data: Trajectories) -> np.ndarray:
    """As they were given, so that they are on one scale in every subset of the people."""
    return np.ones(len(data)) if data.weights is None else data.weights


def pooled(sums: Sequence[np.ndarray], counts: Sequence[np.ndarray]) -> np.ndarray:
    """Draws of a mean over everyone, from subsamples of people who each saw some of the draws.

    A draw is the mean over all subsamples, plus how far its own moved from its own mean. Who
    happens to be in a subsample then adds no spread.
    """
    total = np.maximum(sum(counts), _TINY)
    if len(sums) == 1:
        return sums[0] / total
    overall = sum(x.mean(0) for x in sums) / total
    moves = [
        (x - x.mean(0)) / np.maximum(n, _TINY) * np.sqrt(len(x) / (len(x) - 1))
        for x, n in zip(sums, counts, strict=True)
    ]
    return overall + np.concatenate(moves)


@dataclass(frozen=True)
class Totals:
    """One policy's sums, for each subsample."""

    sums: Mapping[str, list[np.ndarray]]
    people: np.ndarray | None
    """Each person's sum over their decisions, averaged over draws."""
    by_step: Sequence[np.ndarray]
    """The weight of each subsample's decisions at each step."""

    @property
    def decisions(self) -> list[np.ndarray]:
        return [x.sum() for x in self.by_step]

    def mean(self, key: str) -> np.ndarray:
        return pooled(self.sums[key], self.decisions)


def _run(
    piece: Piece,
    draws: Draws,
    positions: np.ndarray,
    data: Trajectories,
    known: Completion | None,
    seed: list[int],
) -> list[Sums]:
    rng = np.random.default_rng(seed)
    records = known.records(draws, data) if known else complete(draws, data, rng)
    return piece(draws, positions, records, rng)


def _completed(
    draws: Draws, data: Trajectories, parts: list[tuple[np.ndarray, np.ndarray]], plan: Plan
) -> Sequence[Completion | None]:
    """Passes that split the draws and the people alike share their imputations."""
    size = len(draws) * sum(x.sum() for x in unknowns(draws.model, data).values()) / len(parts)
    if not 0 < size <= MOST_KEPT:
        return [None] * len(parts)
    key = draws, data, len(parts), plan.seed
    same = (x for (a, b, *rest), x in plan.kept if a is draws and b is data and rest == [*key[2:]])
    if (kept := next(same, None)) is None:
        with ledger(plan.effort) as taken:
            found = completions([(draws.take(own), data.take(who)) for own, who in parts], plan)
        plan.kept.append((key, kept := (found, taken)))
    found, taken = kept
    shortcut(*taken)
    return found


def sweep(
    piece: Piece,
    draws: Draws,
    data: Trajectories,
    plan: Plan,
    label: str,
    cost: float,
    size: int,
    *,
    threads: bool = False,
) -> list[Totals]:
    """`cost` is that of a decision in one draw. A piece holds `size` (draw, person) pairs."""
    work = len(draws) * int(data.decisions.sum()) * cost
    most = min(_MOST_SUBSAMPLES, len(draws) // 10, len(data) // _FEWEST_PEOPLE)
    count = max(1, min(int(np.ceil(work / plan.work)), most))
    if count > 1:
        shortcut(f"For {label.lower()}, each draw met 1 in {count} of the people.")
    # Dealt in order of group and length, so that the subsamples are alike.
    order = np.lexsort((data.lengths, data.world)) if count > 1 else np.arange(len(data))
    subsamples = [order[k::count] for k in range(count)]
    allotted = np.array_split(np.arange(len(draws)), count)
    size = min(size, max(1, 20_000_000 // (data.steps * len(draws.model.states))))
    places, tasks = [], list[Task]()
    parts = list(zip(allotted, subsamples, strict=True))
    for k, known in enumerate(_completed(draws, data, parts, plan)):
        own, subsample = parts[k]
        for who in spans(len(subsample), max(size // 10, 2)):
            people = data.take(subsample[who])
            for which in spans(len(own), size // len(people)):
                places.append((k, subsample[who], which))
                some, seed = (
                    draws.take(own[which]),
                    [plan.seed, Stream.RECORDED_HISTORIES, len(tasks)],
                )
                filled = known and known.take(which, who)
                tasks.append(partial(_run, piece, some, own[which], people, filled, seed))
    totals: dict[int, dict[str, list[np.ndarray]]] = {}
    personal: dict[int, np.ndarray] = {}

    def fold(number: int, results: list[Sums]) -> None:
        k, who, which = places[number]
        for policy, sums in enumerate(results):
            total = totals.setdefault(policy, {})
            if (x := sums.pop(PEOPLE, None)) is not None:
                everyone = personal.setdefault(policy, np.zeros((len(data), *x.shape[1:])))
                everyone[who] += x / len(allotted[k])
            for key, x in sums.items():
                if key not in total:
                    total[key] = [np.zeros((len(own), *x.shape[1:])) for own in allotted]
                total[key][k][which] += x

    plan.gather(tasks, label, work / count, fold, threads=threads)
    by_step = [weights_of(data)[subsample] @ data.attended[subsample] for subsample in subsamples]
    return [Totals(total, personal.get(policy), by_step) for policy, total in totals.items()]
